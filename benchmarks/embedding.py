"""Compares the throughput of the embedder and sentence-transformers on a corpus's chunks. It does not use Ray.

python -m benchmarks.embedding chunks CORPUS chunks.parquet
python -m benchmarks.embedding time chunks.parquet [--gpu] [--embedder MODEL]
"""

import argparse
import os
import statistics
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from corpuscle import Corpus
from corpuscle.models.encoders.embedder import Embedder
from corpuscle.models.encoders.model_cache import load_model, resolve_embedder_config
from corpuscle.models.encoders.tokenization import get_shared_tokenizer
from corpuscle.schemas.settings import Settings

_TEXTS_PER_JOB = 8192  # the size of one GPU job during ingest


def write_chunks(arguments):
    from corpuscle.ingest.segments import iter_chunk_texts

    corpus = Corpus(arguments.corpus)
    texts = []
    for segment in corpus.view().snapshot.segments:
        texts += iter_chunk_texts(corpus.store.read_table(segment.documents), corpus.store.read_table(segment.chunks))
    pq.write_table(
        pa.table({"text": list(dict.fromkeys(texts))}), arguments.file, compression="zstd", compression_level=12
    )


def measure_throughput(create_encoder, texts, round_count):
    """Return chunks per second for each round, and the vectors. `create_encoder` must start with an empty cache."""
    rates = []
    for _ in range(round_count):
        encode = create_encoder()
        encode([f"A line to warm up on, number {n}. " * (1 + n % 20) for n in range(512)])
        started = time.perf_counter()
        vectors = np.concatenate(
            [encode(texts[offset : offset + _TEXTS_PER_JOB]) for offset in range(0, len(texts), _TEXTS_PER_JOB)]
        )
        rates.append(len(texts) / (time.perf_counter() - started))
    return rates, vectors.astype(np.float32)


def compare_encoders(arguments):
    texts = pq.read_table(arguments.file)["text"].to_pylist()[: arguments.max_count]
    settings = Settings(embedder=arguments.embedder)
    config = resolve_embedder_config(settings, None)

    def create_corpuscle_encoder():
        get_shared_tokenizer.cache_clear()
        return Embedder(config, settings.cache_directory, gpu=arguments.gpu).embed_documents

    def create_reference_encoder(precision, **options):
        model = getattr(load_model(config.model, config.revision, "cuda" if arguments.gpu else "cpu"), precision)()
        return lambda texts: model.encode(texts, prompt=config.document_prefix, normalize_embeddings=True, **options)

    encoder_factories = {
        "sentence-transformers": lambda: create_reference_encoder("float"),
        "Corpuscle": create_corpuscle_encoder,
    }
    for size in (256, 1024) if arguments.gpu else ():
        encoder_factories[f"sentence-transformers, f16, batches of {size}"] = lambda size=size: (
            create_reference_encoder("half", batch_size=size)
        )
    backend = Embedder(config, settings.cache_directory, gpu=arguments.gpu).backend
    print(f"{len(texts):,} chunks, {len(os.sched_getaffinity(0))} cores, {backend}")
    print("| | Chunks per second: median (min to max) | Minimum cosine to the first row |\n|---|---|---|")
    reference = None
    for name, create_encoder in encoder_factories.items():
        rates, vectors = measure_throughput(create_encoder, texts, arguments.rounds)
        reference = vectors if reference is None else reference
        cosine = ((vectors * reference).sum(axis=1) / np.linalg.norm(vectors, axis=1)).min()
        rate_summary = f"{statistics.median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"
        print(f"| {name} | {rate_summary} | {cosine:.5f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    chunks_parser = commands.add_parser("chunks")
    chunks_parser.set_defaults(run=write_chunks)
    chunks_parser.add_argument("corpus")
    chunks_parser.add_argument("file")
    time_parser = commands.add_parser("time")
    time_parser.set_defaults(run=compare_encoders)
    time_parser.add_argument("file")
    time_parser.add_argument("--gpu", action="store_true")
    time_parser.add_argument("--embedder")
    time_parser.add_argument("--most", dest="max_count", type=int, help="the maximum number of chunks")
    time_parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
