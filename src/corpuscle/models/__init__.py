"""Chat models, the embedder and the reranker. This package does not import Ray."""
