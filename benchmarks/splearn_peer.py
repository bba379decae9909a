"""Run in scikit-splearn's own environment: print the duration of one job in seconds, and the sum of H."""

import sys
import time

from splearn import Hankel, Spectral
from splearn.datasets.base import load_data_sample

job, path = sys.argv[1:]
data = load_data_sample(path).data
settings = {
    "lrows": 4,
    "lcolumns": 4,
    "version": "factor",
    "partial": True,
    "sparse": True,
    "mode_quiet": True,
}
learner = Spectral(rank=4, **settings)
start_time = time.perf_counter()
hankel = (
    learner.fit(data).hankel if job == "fit" else Hankel(learner.polulate_dictionnaries(data), **settings)
)
print(time.perf_counter() - start_time, hankel.lhankel[0].sum())
