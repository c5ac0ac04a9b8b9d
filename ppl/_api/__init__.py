"""`sample`, `optimize` and `approximate`, which join the layers below them."""
