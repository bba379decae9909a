"""The page's sections and tables."""

from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby
from pathlib import Path
from typing import Any

from spicefast.formats.paths import are_paths
from spicefast.formats.results.output import END_LABEL
from spicefast.formats.source import get_display_name
from spicefast.formatting import format_count
from spicefast.store.files import PathLike, atomic_write
from spicefast.tasks.evaluate import wording
from spicefast.tasks.evaluate.report import charts, findings, process_map

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2933; background: #fff; max-width: 980px;
  margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em; margin-bottom: 0; overflow-wrap: anywhere } h2 { font-size: 1.1em; margin: 1.6em 0 0 }
h3 { font-size: 1em; margin: 1em 0 0 } p { color: #52606d; margin: .2em 0 .6em }
table { border-collapse: collapse } th, td { padding: .3em 1.5em .3em 0; border-bottom: 1px solid #e4e7eb }
th, td { text-align: left } td { overflow-wrap: anywhere; min-width: 7em }
.n { text-align: right; min-width: 0; overflow-wrap: normal; font-variant-numeric: tabular-nums }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(380px, 100%), 1fr)); gap: 0 2em }
svg { width: 100% } svg text { font-size: 12px; fill: #52606d } .grid { stroke: #e4e7eb }
.bar { fill: #dbe4ee } .line { fill: none; stroke: #1769aa; stroke-width: 2 } circle { fill: #1769aa }
.ideal { stroke: #9aa5b1; stroke-dasharray: 4 }
.interval { stroke: #1769aa; stroke-opacity: .35; stroke-width: 3 }
svg .score { fill: #1769aa } svg .count { fill: #6b7785 }
.wide { overflow-x: auto } .map { display: block; margin: auto; min-width: 560px }
.path { fill: none; stroke: #8296ab; marker-end: url(#arrow) } .path:hover { stroke: #1769aa }
.gap { fill: #fff }
marker path { fill: #52606d } .activity rect { fill: #eaf2fa; stroke: #1769aa } .end rect { fill: #e4e7eb }
.map g text:not(.count) { fill: #1f2933 }
.map .label { fill: #1f2933; font-size: 11px; paint-order: stroke; stroke: #fff; stroke-width: 5px;
  stroke-linejoin: round }
"""
_MAX_ACTIVITIES = 30
_SCORED_POSITION_TEXTS = {
    None: "ends included",
    "symbols": "ends left out",
    "last symbols": "for the last symbol of each",
}


def write_report(result: dict[str, Any], data: Any, path: PathLike) -> None:
    paths = data if isinstance(data, list | tuple) else [data]
    title = ", ".join(Path(get_display_name(x)).name for x in paths[:3]) if are_paths(data) else ""
    with atomic_write(path) as stream:
        stream.write(_render_page(result, title).encode(errors="replace"))


def _render_page(result: dict[str, Any], title: str) -> str:
    method_note = f", cross-validated in {len(result['folds'])} folds by case" if "folds" in result else ""
    method_note += f", {_SCORED_POSITION_TEXTS[result.get('scored')]}"
    size_text = (
        f"{format_count(result['positions'], 'prediction')} in "
        f"{format_count(result['sequences'], 'sequence')}"
    )
    unknown_count = result["unknown"]
    unknown_note = (
        f" Symbols that training never saw count as misses: {unknown_count:,}." if unknown_count else ""
    )
    heading = escape(f"{result['method']} on {title}" if title else result["method"])
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>spicefast: {heading}</title><style>{_STYLE}</style>
<h1>{heading}</h1>
<p>{size_text}{method_note}.{unknown_note}</p>
{f"<p>{escape(wording.describe_back_test(result))}</p>" if "back_test" in result else ""}
{f"<p><strong>{wording.TRAINING_DATA_WARNING}</strong></p>" if "is_training_data" in result else ""}
{_render_findings(result)}
{_render_risks(result)}
<h2>Scores</h2><p>The baseline always answers with the last activity's commonest successor.</p>
{_render_scores(result)}
{_render_outcomes(result)}
{_render_times(result)}
{_render_anomalies(result)}
<div class="charts">{"".join(f"<div>{x}</div>" for x in _render_charts(result))}</div>
{_render_map(result)}
{_render_activities(result)}
<h2>Commonest confusions</h2>
{_render_confusions(result)}
</html>
"""


def _render_findings(result: dict[str, Any]) -> str:
    items = (
        f"<li><strong>{escape(text)}</strong></li>" if loses_to_baseline else f"<li>{escape(text)}</li>"
        for text, loses_to_baseline in findings.list_findings(result)
    )
    return f"<h2>Findings</h2><ul>{''.join(items)}</ul>"


def _render_risks(result: dict[str, Any]) -> str:
    risks = result.get("at_risk")
    if not risks or not risks["cases"]:
        return ""
    rows = [
        [str(case["id"]), "; ".join(map(_format_reason, case["reasons"])), f"{case['probability']:.0%}"]
        for case in risks["cases"]
    ]
    overdue_note = " Those that are already overdue are left out." * (risks["kind"] == "deadline")
    return (
        f"<h2>Open cases most at risk</h2><p>Of {format_count(risks['open_cases'], 'open case')}, by "
        f"{escape(findings.describe_question(risks))}.{overdue_note} Beside each reason is what it adds to "
        f"the probability.</p>{_render_table(['Case', 'Reasons', 'Probability'], rows, 2)}"
    )


def _format_reason(reason: dict[str, Any]) -> str:
    cause = reason.get("event")
    if cause is None:
        value = reason["value"]
        cause = f"{reason['attribute']} = {value if isinstance(value, str) else format(value, '.15g')}"
    return f"{cause} ({reason['effect']:+.0%})"


def _render_anomalies(result: dict[str, Any]) -> str:
    if "auc" not in result:
        return ""
    title, rows = wording.describe_anomaly_metrics(result)
    return f"<h2>Anomalies</h2><p>{title}.</p>{_render_table(['', 'Score'], rows, 1)}"


def _render_outcomes(result: dict[str, Any]) -> str:
    if "outcomes" not in result:
        return ""
    header = [x[0].upper() + x[1:] for x in wording.OUTCOME_COLUMNS]
    rows = [[wording.describe_outcome(x), *wording.format_outcome_scores(x)] for x in result["outcomes"]]
    section = f"<h2>Outcomes</h2><p>{wording.OUTCOME_NOTE}</p>{_render_table(['', *header], rows, 1)}"
    for scores in result["outcomes"]:
        rows = [
            [
                " to ".join(map(str, sorted({x["min_length"], x["max_length"]}))),
                *wording.format_outcome_scores(x),
            ]
            for x in scores["by_length"]
        ]
        section += f"<h3>{escape(wording.describe_outcome(scores))}</h3>"
        section += _render_table(["Events so far", *header[:-1]], rows, 1)
    return section


def _render_times(result: dict[str, Any]) -> str:
    section = ""
    if rows := wording.build_time_rows(result):
        section = (
            "<h2>When</h2><p>The error is that of the predicted median. The 10% and 90% bounds should hold "
            "about 80% of the true times.</p>"
        ) + _render_table(["", *map(str.capitalize, wording.TIME_COLUMNS)], rows, 1)
    if "open_cases" in result:
        sentence, rows = wording.describe_open_cases(result)
        section += f"<h2>Running cases</h2><p>{sentence}</p>"
        section += (
            _render_table(["", *map(str.capitalize, wording.TIME_COLUMNS[:2])], rows, 1) if rows else ""
        )
    if "rest_similarity" in result:
        section += f"<h2>The rest of the case</h2><p>{wording.describe_suffix_similarity(result)}</p>"
    return section


def _render_charts(result: dict[str, Any]) -> Iterator[str]:
    if result["over_time"]:
        yield (
            "<h2>Accuracy over time</h2>"
            "<p>A fall beyond the 95% intervals shows that the process has changed.</p>"
            + charts.render_accuracy_over_time(result["over_time"])
        )
    yield (
        "<h2>Accuracy by prefix length</h2><p>A prefix is the events of a case so far.</p>"
        + charts.render_accuracy_by_length(result["by_length"])
    )
    yield (
        "<h2>Calibration</h2><p>On the dashed line, probabilities mean what they say.</p>"
        + charts.render_calibration(result["calibration"])
    )
    curves = [list(x) for _, x in groupby(result["curve"], lambda point: point.get("member"))]
    # Prefer a network's per-epoch curve, which is more informative than a model size search's.
    if points := next((x for x in curves if "epoch" in x[0] and len(x) > 1), next(iter(curves), None)):
        model_name = escape(str(points[0].get("member", result["method"])))
        model_name += ", in the last fold" if "folds" in result else ""
        yield f"<h2>Training curve</h2><p>Model: {model_name}.</p>{charts.render_training_curve(points)}"


def _render_map(result: dict[str, Any]) -> str:
    omitted_count = result["map"]["left_out"]
    wait_note = ", and the median wait" * any(path["wait"] is not None for path in result["map"]["paths"])
    omitted_note = f" and {omitted_count:,} of the activities" * bool(omitted_count)
    return (
        f"<h2>The process</h2><p>From the scored cases. Each path shows how often it is taken{wait_note}. "
        f"Rare paths{omitted_note} are left out.</p>"
        f'<div class="wide">{process_map.render_process_map(result)}</div>'
    )


def _render_activities(result: dict[str, Any]) -> str:
    rows = [
        [
            END_LABEL if row["activity"] is None else row["activity"],
            f"{row['count']:,}",
            f"{row['recall']:.1%}",
            "never chosen" if row["precision"] is None else f"{row['precision']:.1%}",
        ]
        for row in result["by_activity"]
    ]
    truncation_note = f" These are the {_MAX_ACTIVITIES} commonest." * (len(rows) > _MAX_ACTIVITIES)
    return (
        "<h2>Each activity</h2><p>Recall is how often it was the first choice when it came. "
        f"Precision is how often it came when it was the first choice.{truncation_note}</p>"
        + _render_table(["Activity", "Came", "Recall", "Precision"], rows[:_MAX_ACTIVITIES], 1)
    )


def _render_table(header: Sequence[str], rows: Sequence[Sequence[str]], text_column_count: int) -> str:
    """The first `text_column_count` columns hold text, and the others numbers."""

    def render_row(tag: str, cells: Sequence[str]) -> str:
        attributes = [""] * text_column_count + [' class="n"'] * len(cells)
        rendered_cells = (
            f"<{tag}{attribute}>{escape(x)}</{tag}>" for attribute, x in zip(attributes, cells, strict=False)
        )
        return f"<tr>{''.join(rendered_cells)}</tr>\n"

    body = "".join(render_row("td", cells) for cells in rows)
    return f'<div class="wide"><table>{render_row("th", header)}{body}</table></div>'


def _render_scores(result: dict[str, Any]) -> str:
    metrics = {
        "accuracy": ("Accuracy", ".2%"),
        "accuracy_after_first": ("Accuracy, prefixes of length 1 and up", ".2%"),
        "top5": ("In the top 5", ".2%"),
        "ndcg5": ("NDCG@5", ".4f"),
        "perplexity": ("Perplexity (lower is better)", ".3f"),
    }
    for key, name in wording.get_top_k_metric_names(result).items():
        metrics[key] = name, ".4f"
        metrics[f"{key}_after_first"] = f"{name}, {wording.AFTER_FIRST_LABEL}", ".4f"
    rows = []
    for key, (name, format_spec) in metrics.items():
        if result.get(key) is not None:
            baseline = result["successor_baseline"].get(key)
            rows.append(
                [
                    name,
                    format(result[key], format_spec),
                    "" if baseline is None else format(baseline, format_spec),
                ]
            )
            if fold_scores := [fold[key] for fold in result.get("folds", ()) if fold.get(key) is not None]:
                rows[-1].append(f"{min(fold_scores):{format_spec}} to {max(fold_scores):{format_spec}}")
    return _render_table(["", "Model", "Baseline", *["Range over folds"] * ("folds" in result)], rows, 1)


def _render_confusions(result: dict[str, Any]) -> str:
    rows = [
        [
            *(END_LABEL if row[key] is None else row[key] for key in ("seen", "predicted")),
            f"{row['count']:,}",
            f"{row['count'] / result['positions']:.2%}",
        ]
        for row in result["confusions"]
    ]
    return (
        _render_table(["What came", "First choice", "Times", "Of all predictions"], rows, 2)
        if rows
        else "<p>None.</p>"
    )
