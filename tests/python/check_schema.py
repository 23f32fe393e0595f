"""Prints each file that a JSON Schema refuses, and why. Usage: SCHEMA FILE..."""

import json
import sys
from pathlib import Path

import yaml
from jsonschema import Draft202012Validator

schema = json.loads(Path(sys.argv[1]).read_text())
Draft202012Validator.check_schema(schema)
for path in map(Path, sys.argv[2:]):
    for error in Draft202012Validator(schema).iter_errors(yaml.safe_load(path.read_bytes())):
        print(path.name, error.json_path)
