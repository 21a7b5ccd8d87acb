"""`nanwatch doctor`: is this installation fit to train on?"""

from __future__ import annotations

import argparse

from ..core.plain import from_plain
from ..doctor.findings import Finding
from ..report.console import Screen
from . import output, worker

_PATIENCE = 300.0  # seconds for one step: a first import from a network disk, or a kernel that the driver must compile
_MAX_CRASHES = 5
_REINSTALL = "Install a Paddle build made for this device; if it persists, report it to Paddle with this output."


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="default: Paddle's default device")
    output.add_json(parser)


def examine(device: str | None) -> tuple[dict[str, str], list[Finding], dict[str, str]]:
    """The environment, the findings, and each op's result. After a crash, a new worker takes up the remaining ops."""
    environment: dict[str, str] = {}
    findings: list[Finding] = []
    results: dict[str, str] = {}
    for _ in range(_MAX_CRASHES):
        answer = worker.ask("doctor.ops:examine", device, list(results), patience=_PATIENCE)
        if not answer.messages:
            if not environment:
                findings.append(Finding("import", True, f"Python {answer.death} while starting Paddle.", _REINSTALL))
            break
        first, *reports = answer.messages
        if not environment:
            environment, findings = first["environment"], [from_plain(Finding, item) for item in first["findings"]]
            wanted = first["ops"]
        results.update({report["op"]: report.get("result") or f"the process {answer.death}" for report in reports})
        if not answer.death or not reports or "no answer" in answer.death:
            break
    if environment:
        findings += _op_findings(results, wanted, environment["device"])
    return environment, findings, results


def _op_findings(results: dict[str, str], wanted: list[str], device: str) -> list[Finding]:
    by_result: dict[str, list[str]] = {}
    for op, result in results.items():
        by_result.setdefault(result, []).append(op)
    right = by_result.pop("ok", [])
    findings = [
        Finding("ops", True, f"On {device}, {', '.join(ops)}: {result}.", _REINSTALL)
        for result, ops in by_result.items()
    ]
    reference = "float64" if device == "cpu" else "the CPU"
    findings.append(
        Finding("ops", False, f"{len(right)} of {len(wanted)} ops agree with {reference}, forward and backward.")
    )
    left = [op for op in wanted if op not in results]
    return findings + ([Finding("ops", False, f"After those failures, {', '.join(left)} did not run.")] if left else [])


def main(args: argparse.Namespace) -> int:
    environment, findings, results = examine(args.device)
    problems = sum(finding.is_problem for finding in findings)
    if args.json:
        output.print_json(
            {
                "format": "nanwatch-doctor",
                "version": 1,
                "environment": environment,
                "findings": findings,
                "ops": results,
            }
        )
    else:
        screen = Screen()
        screen.title(
            f"{problems} problem{'s' * (problems > 1)} found" if problems else "No problem found",
            "bold red" if problems else "bold green",
        )
        screen.table(("", ""), environment.items())
        screen.line()
        advised = set()
        for finding in sorted(findings, key=lambda finding: not finding.is_problem):
            screen.line(
                f"{'Problem' if finding.is_problem else 'Note'}: {finding.text}", "red" if finding.is_problem else ""
            )
            screen.line(finding.advice if finding.advice and finding.advice not in advised else None, "bold", indent=4)
            advised.add(finding.advice)
    return output.FOUND if problems else output.NOTHING_WRONG
