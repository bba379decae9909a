"""Print benchmark, evaluation and training reports as text tables."""

from collections.abc import Callable
from typing import Any

from spicefast.benchmark.published import DEFECTIVE_PROBLEMS
from spicefast.formats.cells import escape_control_characters
from spicefast.formatting import format_count
from spicefast.tasks.evaluate import wording


def print_benchmark(report: dict[str, Any]) -> None:
    sums = report["sums"]
    runs = {(run["problem"], run["method"]): run for run in report["results"]}
    problems = list(dict.fromkeys(run["problem"] for run in (*report["results"], *report["failed"])))
    summed_problems = next(iter(sums.values()))["problems"]

    def format_rows(
        problem_numbers: list[int], format_cell: Callable[[dict[str, Any]], str]
    ) -> list[list[str]]:
        return [
            [
                str(n),
                *(format_cell(runs[n, method]) if (n, method) in runs else "failed" for method in sums),
            ]
            for n in problem_numbers
        ]

    total_rows = [["Sum", *map(_format_score, sums.values())]] if summed_problems else []
    excluded_problems = [problem for problem in problems if problem not in summed_problems]
    _print_table(
        f"NDCG@5 on the {report['split']} sets (published)",
        list(sums),
        format_rows(summed_problems, _format_score)
        + total_rows
        + format_rows(excluded_problems, _format_score),
    )
    if total_rows and excluded_problems:
        causes = dict.fromkeys(DEFECTIVE_PROBLEMS, "its targets are defective")
        causes |= {run["problem"]: "a run failed" for run in report["failed"]}
        for n in excluded_problems:
            print(f"Problem {n} is not in the sum, because {causes.get(n, 'it is not one of the 15')}.")
    print()
    time_rows = format_rows(problems, "{0[train_seconds]:.2f} + {0[rank_seconds]:.2f}".format)
    _print_table("Seconds to train + to rank", list(sums), time_rows)
    if report["selection"]:
        rows = [[str(row["problem"]), row["method"], _format_score(row)] for row in report["selection"]]
        print()
        _print_table(
            "The best on each public set, scored on the private set (published)",
            ["method", "NDCG@5"],
            [*rows, ["Sum", "", _format_score(report["selection_sum"])]],
        )


def print_evaluation(report: dict[str, Any]) -> None:
    metric_names = {
        "accuracy": "Accuracy",
        "top5": "In the top 5",
        "ndcg5": "NDCG@5",
        "perplexity": "Perplexity",
    }
    metric_names |= wording.get_top_k_metric_names(report)
    rows = []
    for key, name in metric_names.items():
        rows.append([name, f"{report[key]:.4f}", f"{report['baseline'][key]:.4f}"])
        if (score := report.get(f"{key}_after_first")) is not None:
            rows.append([f"  {wording.AFTER_FIRST_LABEL}", f"{score:.4f}", ""])
    columns = ["model", "symbol frequencies"]
    successor_baseline = report.get("successor_baseline", {})
    if successor_baseline:
        columns.append("commonest successor")
        accuracies = [
            f"{x:.4f}"
            for x in (successor_baseline["accuracy"], successor_baseline["accuracy_after_first"])
            if x is not None
        ]
        rows = [[*row, accuracies[i] if i < len(accuracies) else ""] for i, row in enumerate(rows)]
    if "back_test" in report:
        print(wording.describe_back_test(report))
    scored_text = format_count(report["positions"], report.get("scored", "positions").removesuffix("s"))
    unknown_text = format_count(report["unknown"], "unknown symbol")
    _print_table(
        f"{scored_text} in {format_count(report['sequences'], 'sequence')}, with {unknown_text}",
        columns,
        rows,
        corner="",
    )
    print("The symbol frequencies are those of the scored data itself, which flatters that column.")
    if rows := wording.build_time_rows(report):
        print()
        _print_table("When", wording.TIME_COLUMNS[: len(rows[0]) - 1], rows, corner="")
    if "outcomes" in report:
        rows = [
            [escape_control_characters(wording.describe_outcome(x)), *wording.format_outcome_scores(x)]
            for x in report["outcomes"]
        ]
        print()
        _print_table("Outcomes", wording.OUTCOME_COLUMNS, rows, corner="")
        print(wording.OUTCOME_NOTE)
    if "rest_similarity" in report:
        print(f"\n{wording.describe_suffix_similarity(report)}")
    if "open_cases" in report:
        sentence, rows = wording.describe_open_cases(report)
        print()
        if rows:
            _print_table(sentence, wording.TIME_COLUMNS[:2], rows, corner="")
        else:
            print(sentence)
    if "auc" in report:
        title, rows = wording.describe_anomaly_metrics(report)
        print(f"\n{title}", *(f"{name:<14}{value}" for name, value in rows), sep="\n")


def print_candidates(metadata: dict[str, Any]) -> None:
    rows = [
        [
            escape_control_characters(str(row["name"])),
            f"{row['validation_ndcg5']:.4f}",
            f"{row['weight']:.3f}" if row["weight"] else "dropped",
        ]
        for row in metadata["candidates"]
    ]
    total_row = ["mixture", f"{metadata['validation_ndcg5']:.4f}", ""]
    _print_table("On validation data", ["NDCG@5", "weight"], [*rows, total_row], corner="Member")


def _format_score(entry: dict[str, Any]) -> str:
    return f"{entry['score']:.4f}" + ("" if entry["published"] is None else f" ({entry['published']:.4f})")


def _print_table(title: str, columns: list[str], rows: list[list[str]], corner: str = "Problem") -> None:
    rows = [[corner, *columns], *rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(title)
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
