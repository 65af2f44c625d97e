"""The baseline pipeline: Ray Data, Docling's model-free PDF pipeline and hybrid chunker, and sentence-transformers.

It is tuned for throughput: one actor per core, with each model loaded once; all steps in one actor, so that no core
waits for another; and the largest files first.
"""

import os
import sys
from pathlib import Path

from corpuscle.ray_jobs.cluster import connect_to_ray  # isort: skip (the same private, offline Ray as Corpuscle's)

import ray

from corpuscle.models import hub
from corpuscle.models.encoders.model_cache import DEFAULT_EMBEDDER


class StockPipeline:
    def __init__(self, mode, model):
        from docling.datamodel.base_models import InputFormat
        from docling.document_converter import DocumentConverter, NativePdfFormatOption

        self.converter = DocumentConverter(format_options={InputFormat.PDF: NativePdfFormatOption()})
        self.model = None
        if mode != "parse":
            import torch
            from docling.chunking import HybridChunker
            from docling_core.transforms.chunker.tokenizer.huggingface import HuggingFaceTokenizer
            from sentence_transformers import SentenceTransformer

            self.model = SentenceTransformer(model, device="cpu").to(getattr(torch, mode))
            self.chunker = HybridChunker(
                tokenizer=HuggingFaceTokenizer.from_pretrained(model, self.model.max_seq_length)
            )

    def __call__(self, row):
        document = self.converter.convert(row["path"]).document
        if self.model is None:
            return [{**row, "text": document.export_to_markdown()}]
        texts = [self.chunker.contextualize(chunk) for chunk in self.chunker.chunk(document)]
        vectors = self.model.encode(texts)
        return [{**row, "text": text, "vector": vector} for text, vector in zip(texts, vectors, strict=True)]


def main(mode, source_directory, output_directory):
    paths = sorted(Path(source_directory).iterdir(), key=lambda path: -path.stat().st_size)
    with connect_to_ray():
        files = ray.data.from_items([{"path": str(path)} for path in paths], override_num_blocks=len(paths))
        pool = ray.data.ActorPoolStrategy(size=len(os.sched_getaffinity(0)), max_tasks_in_flight_per_actor=1)
        arguments = mode, str(hub.locate_model(DEFAULT_EMBEDDER))
        files.flat_map(
            StockPipeline, compute=pool, num_cpus=1, fn_constructor_args=arguments
        ).materialize().write_parquet(output_directory)


if __name__ == "__main__":
    main(*sys.argv[1:])
