"""Lambda entry points. Each is a thin call into lambdaml."""
