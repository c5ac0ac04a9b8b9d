"""Model statements, and the interpreter that turns a body of them into a density or into draws."""
