"""One transition of each sampler, as pure functions that can be read beside the papers."""
