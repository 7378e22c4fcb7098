#!/usr/bin/env sh
# Builds the zip, and creates or updates the stack. Takes the options of `lambdaml deploy`.
exec "${PYTHON:-python3}" -m lambdaml deploy "$@"
