"""`specialized-decode doctor`."""

import json
from dataclasses import asdict

import typer

from ..tools.doctor import examine
from .options import Json


def doctor(as_json: Json = False) -> None:
    """Check the GPU, the versions, the compilers and the cache.

    The exit status is 1 if something is missing.
    """
    findings = []
    for finding in examine():
        findings.append(finding)
        if not as_json:
            print(f"{finding.status:8} {finding.check:19} {finding.detail}", flush=True)
            if finding.advice:
                print(f"{'':28} {finding.advice}")
    healthy = all(finding.status != "problem" for finding in findings)
    if as_json:
        print(json.dumps({"ok": healthy, "checks": [*map(asdict, findings)]}))
    raise typer.Exit(0 if healthy else 1)
