"""Runs and publishes every fold of OpenML's task 1882 (anneal), against the stand-in.

python -m tests.openml.whole_task TASK_FOLDER SCHEMA_FOLDER
"""

import argparse
import importlib
import sys
import tempfile
from pathlib import Path

import arff
import numpy as np
import optax
import pandas as pd
from lxml import etree

from flax_extra.cross_validation import Learner
from tests.cross_validation.models import MLP
from tests.openml.stand_in import read_task, serving

LEARNER = Learner(MLP(n_outputs=6, width=128), optax.adam(1e-2), n_epochs=30)


def run_and_publish(model, task_id, **options):
    """Call this inside `serving`."""
    import openml

    importlib.import_module("flax_extra.openml")
    run = openml.runs.run_model_on_task(model, task_id, avoid_duplicate_runs=False, **options)
    openml.config.apikey = "a-key-for-the-stand-in"
    try:
        return run.publish()
    finally:
        openml.config.apikey = ""


def uploaded_predictions(server):
    """The latest run's predictions, as the server got them."""
    table = arff.loads(server.runs[-1]["predictions"])
    return pd.DataFrame(table["data"], columns=[name for name, _ in table["attributes"]])


def predicts_each_row_once(predictions, n_rows):
    rows = predictions.groupby("repeat")["row_id"]
    return all(sorted(ids) == list(range(n_rows)) for _, ids in rows)


def schema_errors(server, folder):
    """What the real server's schemas object to in the uploads."""
    uploads = [("implementation.xsd", flow) for flow in server.flows]
    uploads += [("run.xsd", run["description"]) for run in server.runs]
    errors = []
    for name, upload in uploads:
        schema = etree.XMLSchema(file=str(Path(folder, name)))
        schema.validate(etree.fromstring(upload.encode()))
        errors += map(str, schema.error_log)
    return errors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task_folder")
    parser.add_argument("schema_folder")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, serving(folder) as server:
        run = run_and_publish(LEARNER, server.add_task(read_task(arguments.task_folder)))
    repeats = run.fold_evaluations["predictive_accuracy"].values()
    accuracy = np.array([list(folds.values()) for folds in repeats])
    is_complete = predicts_each_row_once(uploaded_predictions(server), n_rows=898)
    errors = schema_errors(server, arguments.schema_folder)
    print(f"accuracy over {accuracy.size} folds: {accuracy.mean():.4f} +- {accuracy.std():.4f}")
    print(f"every row predicted once a repeat: {is_complete}")
    print(f"schema errors: {errors or 'none'}")
    return 0 if accuracy.mean() >= 0.95 and is_complete and not errors else 1


if __name__ == "__main__":
    sys.exit(main())
