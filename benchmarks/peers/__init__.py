"""The suites as each library runs them.

Each module has `samplers(key, data)`, which compiles and returns a `fit(seed)` for each of its settings. A fit
gives its draws, its seconds of warm-up and sampling, and its gradients and divergences after warm-up.
"""
