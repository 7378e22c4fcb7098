"""Inside a script that ``lambdaml run`` has started."""
