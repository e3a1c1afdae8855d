"""Embeddings and networks. They know nothing of solvers or losses."""
