"""NDCG@5 on problems 1 to 15, from Tables 2 and 3 of Zhao, Chu, Zhou and Tu (ICGI 2016)."""

PROBLEMS = range(1, 16)
# The targets of these problems are for the symbol after next, so score sums exclude them.
DEFECTIVE_PROBLEMS = (14, 15)

# fmt: off
_PUBLIC_SCORES = {
    "3gram": (
        0.842825, 0.817825, 0.775519, 0.537655, 0.598158, 0.674949, 0.442091, 0.590873,
        0.858806, 0.413004, 0.38855, 0.700295, 0.435876, 0.338599, 0.251157,
    ),
    "spectral-baseline": (
        0.874877, 0.87404, 0.828139, 0.431704, 0.292452, 0.429366, 0.324983, 0.491134,
        0.741451, 0.256069, 0.329707, 0.55699, 0.328572, 0.406484, 0.277731,
    ),
    "wngm": (
        0.841534, 0.817638, 0.779835, 0.588389, 0.690147, 0.759378, 0.503653, 0.61359,
        0.896695, 0.44162, 0.441006, 0.747883, 0.492081, 0.362929, 0.260136,
    ),
    "mlp": (
        0.894517, 0.904835, 0.86131, 0.528351, 0.761046, 0.705684, 0.685551, 0.615426,
        0.921942, 0.556514, 0.51323, 0.715182, 0.524219, 0.350904, 0.263684,
    ),
    "cnn": (
        0.877351, 0.897068, 0.850179, 0.531538, 0.743044, 0.667631, 0.6506, 0.603933,
        0.904356, 0.553421, 0.499009, 0.667296, 0.521, 0.357211, 0.269752,
    ),
    "lstm": (
        0.903276, 0.910337, 0.874903, 0.422016, 0.685619, 0.769689, 0.5767, 0.574858,
        0.952874, 0.528451, 0.443673, 0.664733, 0.385525, 0.366087, 0.266703,
    ),
    # The highest of Zhao et al., Shibata and Heinz, and Sato et al. (all PMLR 57).
    "auto": (
        0.915, 0.920, 0.888, 0.634, 0.787, 0.871, 0.783, 0.646,
        0.962, 0.595, 0.529, 0.807, 0.592, 0.406, 0.278,
    ),
}
_SELECTED_PRIVATE_SCORES = (
    0.905435, 0.909176, 0.881451, 0.579369, 0.777499, 0.754421, 0.684236, 0.629736,
    0.953808, 0.52535, 0.511706, 0.749253, 0.520801, 0.470133, 0.30795,
)
# fmt: on


def get_public_score(method: str, problem: int) -> float | None:
    """Return the published public-set score of `method` on `problem`, or None.

    `compact` gets the paper's best score. "spectral" and "spectral-baseline" share one column.
    """
    if method == "compact" and problem in PROBLEMS:
        return max(scores[problem - 1] for name, scores in _PUBLIC_SCORES.items() if name != "auto")
    scores = _PUBLIC_SCORES.get("spectral-baseline" if method == "spectral" else method)
    return scores[problem - 1] if scores and problem in PROBLEMS else None


def get_selected_private_score(problem: int) -> float | None:
    """Return the private-set score of the paper's model that scored best on the public set, or None."""
    return _SELECTED_PRIVATE_SCORES[problem - 1] if problem in PROBLEMS else None
