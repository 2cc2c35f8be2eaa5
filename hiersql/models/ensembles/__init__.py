"""The ensembles: `blend` (candidate generation and reranking) and `selector` (a switching hybrid)."""
