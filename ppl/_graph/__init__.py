"""The graph of a traced function, its analyses, and the caches of what is compiled from it."""
