"""Draws a blind, stratified sample for a person to code, and estimates the review's quality from the codes."""

import hashlib
import logging
import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from corpuscle.access import audit_log
from corpuscle.discovery import input_files
from corpuscle.discovery.production.numbering import assign_control_numbers
from corpuscle.discovery.results import IntervalEstimate, SampleReport, SampleRequest, Stratum
from corpuscle.discovery.selection import require_admin, select_documents, serialize_filter
from corpuscle.discovery.tags import history
from corpuscle.discovery.terms.evaluation import match_terms
from corpuscle.discovery.terms.syntax_tree import OrNode
from corpuscle.query.context import QueryContext
from corpuscle.schemas.errors import BadArgumentsError, BadRequestError, MissingObjectError
from corpuscle.schemas.object_keys import ObjectPrefix
from corpuscle.schemas.snapshot import FrozenModel
from corpuscle.storage.locations import normalize_location
from corpuscle.tabular.files import check_output, write_table

_logger = logging.getLogger(__name__)

# Stratum names, which are stored with each sample.
FOUND = "found"
MISSED = "passed over by the review"
CULLED = "culled by the terms"
UNREVIEWED = "all"
NO_VERDICT = "without a verdict"

_CODED_SHEET_ROLES = {"item": ("item",), "responsive": ("responsive", "relevant", "responsiveness", "code", "coding")}
_YES_PATTERN = re.compile(r"y|yes|1|1\.0|true|t|r|responsive|relevant")
_NO_PATTERN = re.compile(r"n|no|0|0\.0|false|f|nr|(not?|non|un|ir)[ _-]?(responsive|relevant)")
_ITEM_ID_PATTERN = re.compile(r"(S[0-9A-F]{10})-([0-9]+)")


class _SampleDesign(FrozenModel):
    """The strata of a sample. They are stored in the corpus, not in the sheet, so that the coder cannot see them."""

    snapshot: int
    seed: int
    sizes: dict[str, int]  # the document count of each stratum
    strata: list[str]  # the stratum of each item
    control_numbers: list[str]

    def build_report(self, sample_id: str, codes: Sequence[bool] | None = None) -> SampleReport:
        """Return the counts per stratum. `codes` says whether each item is responsive."""
        item_strata = np.array(self.strata)
        is_responsive = np.array(codes or [])
        strata = [
            Stratum(
                name=name,
                documents=size,
                sampled=self.strata.count(name),
                responsive=int(is_responsive[item_strata == name].sum()) if codes else None,
            )
            for name, size in self.sizes.items()
        ]
        return SampleReport(sample=sample_id, snapshot=self.snapshot, seed=self.seed, strata=strata)


def _get_design_key(sample_id: str) -> str:
    return f"{ObjectPrefix.DISCOVERY}/samples/{sample_id}.json"


def draw_sample(context: QueryContext, request: SampleRequest) -> SampleReport:
    """Draw up to `request.size` documents per stratum, store the design, and write the sheet to `request.out`."""
    require_admin(context, "draw a sample")
    output_uri = normalize_location(request.out)
    check_output(output_uri, context.store.s3_options)
    if request.scan and request.found:
        raise BadArgumentsError("pass --scan or --found, not both")
    selection = select_documents(context, request)
    documents = selection.documents
    notes = selection.notes
    population = selection.remove_duplicates(selection.mask)
    is_retained = population
    strata = {}
    if request.terms:
        any_term = OrNode(tuple(node for _, node in input_files.read_terms(request.terms, context.store.s3_options)))
        (is_hit,) = match_terms(documents, selection.mask, [any_term])
        is_retained = documents.expand_to_families(selection.remove_duplicates(is_hit)) & population
        strata = {FOUND: is_retained, CULLED: population & ~is_retained}
    if request.scan or request.found:
        is_unreviewed = np.zeros_like(is_retained)
        if request.scan:
            is_found, is_unreviewed, scan_notes = input_files.read_scan(documents, request.scan, request.verdict)
            notes += scan_notes
        else:
            is_found = history.find_tagged_documents(documents, [request.found or ""])
        is_not_found = is_retained & ~selection.remove_duplicates(is_found)
        is_unreviewed = is_not_found & selection.remove_duplicates(is_unreviewed)
        strata |= {FOUND: is_retained & ~is_not_found, MISSED: is_not_found & ~is_unreviewed}
        if is_unreviewed.any():
            strata[NO_VERDICT] = is_unreviewed
    strata = strata or {UNREVIEWED: population}
    if not population.any():
        raise BadRequestError("there is no document to sample; broaden the filters")

    generator = np.random.default_rng(request.seed)
    items: list[tuple[int, str]] = []
    for stratum, mask in strata.items():
        sampled_rows = generator.permutation(np.flatnonzero(mask))[: request.size]
        items += [(int(catalog_row), stratum) for catalog_row in sampled_rows]
    items = [items[index] for index in generator.permutation(len(items)).tolist()]
    rows = [catalog_row for catalog_row, _ in items]
    design = _SampleDesign(
        snapshot=context.snapshot.number,
        seed=request.seed,
        sizes={stratum: int(mask.sum()) for stratum, mask in strata.items()},
        strata=[stratum for _, stratum in items],
        control_numbers=assign_control_numbers(documents).gather(rows).to_list(),
    )
    data = design.model_dump_json().encode()
    sample_id = f"S{hashlib.sha256(data).hexdigest()[:10].upper()}"
    details = {"sample": sample_id, "seed": request.seed, **serialize_filter(request)}
    event = audit_log.ChangeEvent(context.access.user, "sample", details=details)
    if not event.commit_object(context.store, _get_design_key(sample_id), data):
        event.record_event(context.store)  # the same sample was drawn before
    _logger.info("drew sample %s: %d documents from %d strata", sample_id, len(rows), len(strata))
    sheet = {
        "item": [f"{sample_id}-{number}" for number in range(1, len(rows) + 1)],
        "control_number": design.control_numbers,
        "path": context.catalog.paths.gather(rows),
    }
    table = pl.DataFrame(sheet).with_columns(responsive=pl.lit(None, pl.String))
    write_table(output_uri, table, context.store.s3_options)
    notes.append(
        f"Enter yes or no in the responsive column of {request.out}, then run: corpuscle sample --coded {request.out}"
    )
    return design.build_report(sample_id).model_copy(update={"notes": notes})


def _read_codes(context: QueryContext, location: str) -> tuple[str, _SampleDesign, list[bool]]:
    """Return the sample id, its design, and whether each item is coded responsive."""
    sheet = input_files.load_sheet(context, location, _CODED_SHEET_ROLES, "responsive")
    codes: dict[int, bool] = {}
    errors = []
    sample_ids = set()
    for item, code in zip(sheet.get_texts("item"), sheet.get_texts("responsive"), strict=True):
        item_match = _ITEM_ID_PATTERN.fullmatch(item.upper())
        is_responsive = bool(_YES_PATTERN.fullmatch(code.lower()))
        if not item_match:
            errors.append(f"{item!r} is not a sample item id")
        elif not is_responsive and not _NO_PATTERN.fullmatch(code.lower()):
            errors.append(f"{item} is {f'coded {code!r}' if code else 'not coded'}; enter yes or no")
        elif codes.setdefault(int(item_match[2]), is_responsive) != is_responsive:
            errors.append(f"{item} is coded both yes and no")
        else:
            sample_ids.add(item_match[1])
    if len(sample_ids) > 1:
        errors = [f"the sheet mixes the samples {', '.join(sorted(sample_ids))}"]
    input_files.raise_for_errors(location, errors)
    (sample_id,) = sample_ids
    try:
        design = _SampleDesign.model_validate_json(context.store.get_object(_get_design_key(sample_id)))
    except MissingObjectError as error:
        raise BadRequestError(f"the sample {sample_id} was not drawn from this corpus") from error
    item_numbers = range(1, len(design.strata) + 1)
    # Every item is required: omitting those that are hard to code would bias the estimates.
    errors = [
        f"{sample_id}-{number} is {'unknown' if number in codes else 'missing'}"
        for number in sorted({*codes} ^ {*item_numbers})
    ]
    input_files.raise_for_errors(location, errors)
    return sample_id, design, [codes[number] for number in item_numbers]


def evaluate_sample(context: QueryContext, location: str, confidence: float) -> SampleReport:
    """Estimate recall, precision, richness and elusion from the coded sheet at `location`."""
    require_admin(context, "see a sample's strata")
    if not 0.5 <= confidence < 1:
        raise BadArgumentsError(f"confidence must be at least 0.5 and less than 1, got {confidence}")
    sample_id, design, codes = _read_codes(context, location)
    report = design.build_report(sample_id, codes)
    return report.model_copy(update={"confidence": confidence, **estimate_metrics(report.strata, confidence)})


def estimate_metrics(strata: Sequence[Stratum], confidence: float) -> dict[str, IntervalEstimate | None]:
    """Return each metric with an exact interval.

    Each stratum has hypergeometric bounds, and a metric divides its error probability among the strata that it uses.
    """
    from corpuscle.utils.sampling_bounds import compute_relevant_bounds

    strata_by_name = {stratum.name: stratum for stratum in strata if stratum.documents}

    def estimate_responsive_counts(*names: str) -> dict[str, np.ndarray]:
        """Map each nonempty stratum of `names` to its estimate, lower bound and upper bound."""
        used_strata = [strata_by_name[name] for name in names if name in strata_by_name]
        partly_sampled_count = sum(stratum.sampled < stratum.documents for stratum in used_strata)
        tail_probability = (1 - confidence) / 2 / max(1, partly_sampled_count)
        counts = {}
        for stratum in used_strata:
            if stratum.responsive is not None:
                estimate = stratum.documents * stratum.responsive / stratum.sampled
                interval = compute_relevant_bounds(
                    stratum.documents, stratum.sampled, stratum.responsive, tail_probability
                )
                counts[stratum.name] = np.array([estimate, *interval])
        return counts

    def estimate_proportion(*names: str) -> IntervalEstimate | None:
        counts = estimate_responsive_counts(*names)
        if not counts:
            return None
        document_count = sum(strata_by_name[name].documents for name in counts)
        estimate, low, high = np.sum(list(counts.values()), axis=0) / document_count
        return IntervalEstimate(estimate=estimate, low=low, high=high)

    counts = estimate_responsive_counts(FOUND, MISSED, NO_VERDICT, CULLED)
    found_estimate, found_low, found_high = counts.pop(FOUND, np.zeros(3))
    missed_estimate, missed_low, missed_high = sum(counts.values(), np.zeros(3))
    recall = None
    if found_estimate + missed_estimate:
        recall = IntervalEstimate(
            estimate=found_estimate / (found_estimate + missed_estimate),
            low=found_low / (found_low + missed_high),
            high=found_high / (found_high + missed_low),
        )
    return {
        "recall": recall,
        "precision": estimate_proportion(FOUND),
        "richness": estimate_proportion(*strata_by_name),
        "elusion": estimate_proportion(MISSED, NO_VERDICT, CULLED),
        "elusion_of_terms": estimate_proportion(CULLED),
        "elusion_of_review": estimate_proportion(MISSED),
    }
