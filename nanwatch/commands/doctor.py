"""`nanwatch doctor` checks whether this installation of Paddle is fit for training."""

from __future__ import annotations

import argparse
from typing import NamedTuple

from ..core.plain import from_plain
from ..doctor.findings import InstallationFinding
from ..report.console import Screen
from . import output, worker

# One step can be slow: a first import from a network disk, or a kernel that the driver must compile.
_STEP_TIMEOUT_SECONDS = 300.0
_MAX_CRASHES = 5
_REINSTALL = (
    "Install a Paddle build made for this device. If the problem remains, report it to Paddle with this output."
)


class _Examination(NamedTuple):
    environment: dict[str, str]
    findings: list[InstallationFinding]
    op_results: dict[str, str]  # "ok", or what went wrong, for each op that was started


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, gpu, gpu:N or a plug-in (default: Paddle's default device)")
    output.add_json_flag(parser)


def main(args: argparse.Namespace) -> int:
    examination = _examine(args.device)
    if args.json:
        output.print_json(
            {
                "format": "nanwatch-doctor",
                "version": 1,
                "environment": examination.environment,
                "findings": examination.findings,
                "ops": examination.op_results,
            }
        )
    else:
        _show(examination)
    if any(finding.is_problem for finding in examination.findings):
        return output.FOUND
    return output.NOTHING_WRONG


def _examine(device: str | None) -> _Examination:
    """Check the installation and its ops in a worker. After a crash, a new worker goes on with the remaining ops."""
    answer = _ask_worker(device, finished_ops=[])
    if not answer.messages:
        finding = _problem("import", f"Python {answer.failure} while starting Paddle.")
        return _Examination(environment={}, findings=[finding], op_results={})

    installation = answer.messages[0]
    op_results = _op_results_in(answer)
    for _ in range(_MAX_CRASHES - 1):
        if not _crashed_in_an_op(answer):
            break
        answer = _ask_worker(device, finished_ops=list(op_results))
        op_results.update(_op_results_in(answer))

    environment = installation["environment"]
    findings = [from_plain(InstallationFinding, data) for data in installation["findings"]]
    findings += _op_findings(op_results, installation["ops"], environment["device"])
    return _Examination(environment, findings, op_results)


def _ask_worker(device: str | None, finished_ops: list[str]) -> worker.Answer:
    """Run one worker. Its first message describes the installation, and the others are about ops."""
    return worker.ask("doctor.ops:examine", device, finished_ops, patience=_STEP_TIMEOUT_SECONDS)


def _op_results_in(answer: worker.Answer) -> dict[str, str]:
    """Return the result of each op that a worker started.

    The worker names each op before it runs it. So an op with no result is the one in which the worker failed.
    """
    results = {}
    for message in answer.messages[1:]:
        result = message.get("result")
        if not result:
            result = f"the process {answer.failure}"
        results[message["op"]] = result
    return results


def _crashed_in_an_op(answer: worker.Answer) -> bool:
    """Return whether a worker died after it had started an op. A worker that hung does not count."""
    if answer.failure is None or worker.NO_ANSWER in answer.failure:
        return False
    return len(answer.messages) > 1


def _op_findings(op_results: dict[str, str], all_ops: list[str], device: str) -> list[InstallationFinding]:
    """Return a problem for each way in which ops failed, and notes on the ops that passed or did not run."""
    ops_by_result: dict[str, list[str]] = {}
    for op, result in op_results.items():
        ops_by_result.setdefault(result, []).append(op)
    passed = ops_by_result.pop("ok", [])

    findings = []
    for result, ops in ops_by_result.items():
        findings.append(_problem("ops", f"On {device}, {', '.join(ops)}: {result}."))

    if device == "cpu":
        reference = "float64"
    else:
        reference = "the CPU"
    findings.append(_note("ops", f"{len(passed)} of {len(all_ops)} ops agree with {reference}, forward and backward."))

    not_run = [op for op in all_ops if op not in op_results]
    if not_run:
        findings.append(_note("ops", f"After those failures, {', '.join(not_run)} did not run."))
    return findings


def _problem(topic: str, text: str) -> InstallationFinding:
    return InstallationFinding(topic, is_problem=True, text=text, advice=_REINSTALL)


def _note(topic: str, text: str) -> InstallationFinding:
    return InstallationFinding(topic, is_problem=False, text=text)


def _show(examination: _Examination) -> None:
    """Print the environment, the problems and then the notes. Each piece of advice is printed once."""
    problems = [finding for finding in examination.findings if finding.is_problem]
    notes = [finding for finding in examination.findings if not finding.is_problem]

    screen = Screen()
    if not problems:
        screen.title("No problem found", "bold green")
    elif len(problems) == 1:
        screen.title("1 problem found", "bold red")
    else:
        screen.title(f"{len(problems)} problems found", "bold red")
    screen.table(("", ""), examination.environment.items())
    screen.line()

    advice_shown = set()
    for finding in problems + notes:
        if finding.is_problem:
            screen.line(f"Problem: {finding.text}", "red")
        else:
            screen.line(f"Note: {finding.text}")
        if finding.advice and finding.advice not in advice_shown:
            screen.line(finding.advice, "bold", indent=4)
            advice_shown.add(finding.advice)
