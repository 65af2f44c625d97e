"""Compares two shard replicas on a real Ray Serve with the same calls in one process."""

import random
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from pydantic import SecretStr

from corpuscle import Corpus
from corpuscle.corpus.view import TOOLS
from tests.support.files import write_tree
from tests.support.inline import run_ingest
from tests.support.processes import find_free_port

WORDS = ["rent", "lease", "escrow", "price", "notice", "term", "breach", "party", "goods", "audit"]
CALLS = [
    ("grep", {"pattern": "rent le", "limit": 4}),
    ("grep", {"pattern": r"\w{6} \w{6}", "all": True, "glob": "*1.txt"}),
    ("search", {"query": "escrow breach", "mode": "keyword"}),
    ("search", {"query": "what the tenant pays", "mode": "semantic", "folder": "/docs/b"}),
    ("search", {"query": "audit of goods"}),
    ("status", {}),
]


@pytest.fixture(scope="module")
def sharded_service(isolated, tmp_path_factory):
    from corpuscle.ray_jobs.cluster import connect_to_ray  # isort: skip

    from ray import serve

    from corpuscle.serve.app import build_application
    from corpuscle.serve.shards import rank_shards

    rng = random.Random(0)
    root = tmp_path_factory.mktemp("sharded")
    corpus = Corpus(root / "corpus")
    owners = set()
    while len(owners) < 2:
        batch_id = rng.randrange(10**6)
        texts = {
            f"{'ab'[n % 2]}/{batch_id}-{n}.txt": " ".join(rng.choices(WORDS, k=rng.randint(3, 30))) for n in range(8)
        }
        run_ingest(corpus, write_tree(root / "docs", texts))
        owners = {rank_shards(segment.id, 2)[0] for segment in corpus.view().snapshot.segments}
    settings = corpus.settings.model_copy(update={"shards": 2, "token": SecretStr("t")})
    port = find_free_port()
    with connect_to_ray():
        serve.start(http_options={"port": port})
        serve.run(build_application(settings), name="corpuscle")
        headers = {"Authorization": "Bearer t"}
        with httpx.Client(base_url=f"http://127.0.0.1:{port}/v1", headers=headers, timeout=120) as client:
            yield client, [TOOLS[name](corpus.view(), call).model_dump(mode="json") for name, call in CALLS]
        serve.shutdown()


def post_call(client, call):
    return client.post(call[0], json=call[1]).raise_for_status().json()


def kill_shards(*shards):
    import ray

    for actor in ray.util.list_named_actors(all_namespaces=True):
        if any(f"#shard-{shard}#" in actor["name"] for shard in shards):
            ray.kill(ray.get_actor(**actor))
            shards = tuple(shard for shard in shards if f"#shard-{shard}#" not in actor["name"])
    assert not shards


def test_concurrent_sharded_results_match_in_process_results(sharded_service):
    client, expected = sharded_service
    assert [post_call(client, call) for call in CALLS] == expected
    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(lambda call: post_call(client, call), CALLS * 8)) == expected * 8


def test_segments_fail_over_to_remaining_replica(sharded_service):
    client, expected = sharded_service
    kill_shards(0)
    assert [post_call(client, call) for call in CALLS] == expected


def test_result_reports_missing_segments(view_of):
    from ray.exceptions import ActorDiedError

    from corpuscle.serve.shards import RemoteShards

    class DeadHandle:
        def __getattr__(self, name):
            return self

        def __call__(self, *arguments, **options):
            if "timeout_s" in options:
                raise ActorDiedError
            return self

    view = view_of({"a.txt": "rent"})
    view.shards = RemoteShards([DeadHandle(), DeadHandle()], 1)
    for listing in (view.grep("rent"), view.search("rent", mode="keyword")):
        assert (listing.items, listing.total, listing.missing_segments) == ([], None, 1)
        assert "incomplete" in listing.render()
