"""`sample`, `optimize`, `approximate` and `log_evidence`, which join the layers below them."""
