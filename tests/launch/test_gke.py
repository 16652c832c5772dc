"""The job for GKE."""

import subprocess
from pathlib import Path

import yaml

from tests.helpers import ROOT


def test_the_gke_job_reads_prepared_data_and_fails_once_on_what_cannot_heal(tmp_path):
    _, job = yaml.safe_load_all((ROOT / "launch/gke.yaml").read_text())
    pod = job["spec"]["template"]["spec"]
    (copier,), (train,) = pod["initContainers"], pod["containers"]
    rules = job["spec"]["podFailurePolicy"]["rules"]
    final = {rule["onExitCodes"]["containerName"]: rule["onExitCodes"]["values"] for rule in rules}
    variables = {variable["name"]: variable["value"] for variable in train["env"]}
    assert final["train"] == [1, 2] and int(variables["TURNCREDIT_RETRY_STATUS"]) not in (0, 1, 2)

    command = [word.replace(" /", f" {tmp_path}/") for word in copier["command"]]
    (tmp_path / "data").mkdir()
    assert subprocess.run(command).returncode in final[copier["name"]]
    for folder in ("wikipedia-index", "tensorflow_datasets/trivia_qa/rc.nocontext"):
        (tmp_path / "bucket" / folder).mkdir(parents=True)
    subprocess.run(command, check=True)
    assert Path(f"{tmp_path}{variables['TFDS_DATA_DIR']}/trivia_qa/rc.nocontext").exists()
