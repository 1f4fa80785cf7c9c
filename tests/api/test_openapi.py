import re
import subprocess
import sys

import jsonschema
import pytest

from pruner.api.operations import OPERATIONS

CHECKS = (
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
)


@pytest.mark.parametrize("path", [f"/v1{operation.path}" for operation in OPERATIONS])
def test_examples_fit_their_schemas_and_work(client, path):
    route = client.get("/openapi.json").json()["paths"][path]["post"]
    request = route["requestBody"]["content"]["application/json"]
    jsonschema.validate(request["example"], request["schema"])
    response = client.post(path, json=request["example"])
    assert response.status_code == 200
    reply = route["responses"]["200"]["content"]["application/json"]
    jsonschema.validate(response.json(), reply["schema"])


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(client, tmp_path):
    command = [
        *(sys.executable, "-m", "schemathesis.cli", "run", f"{client.base_url}/openapi.json"),
        *("--seed=0", "--max-examples=10", "--phases=examples,coverage,fuzzing"),
        *(f"--checks={','.join(CHECKS)}", "--suppress-health-check=all", "--request-timeout=600"),
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Tested: 15" in result.stdout


def test_the_docs_page_needs_no_other_host(client):
    links = re.findall(r'(?:src|href)="(.*?)"', client.get("/docs").text)
    assert links
    assert all(link.startswith("/") and not link.startswith("//") for link in links)
    assert {client.get(link).status_code for link in links} == {200}
