"""Turn a Python function into compiled programs that do not depend on the values of its data."""
