"""Run in tokengrams' own environment: print the duration of one job in seconds, and its query results."""

import json
import sys
import time

import numpy as np
from tokengrams import InMemoryIndex

job, path = sys.argv[1:]
tokens = np.load(path).tolist()
queries = json.load(sys.stdin)
vocabulary_size = max(tokens) + 1
start_time = time.perf_counter()
index = InMemoryIndex(tokens, vocab=vocabulary_size)
if job == "count":
    seconds = time.perf_counter() - start_time
    results = list(map(index.count, queries))
else:
    start_time = time.perf_counter()
    batch_counts = (
        np.array(index.batch_count_next(queries[n : n + 100])) for n in range(0, len(queries), 100)
    )
    top_ids = np.concatenate([np.argpartition(-counts, range(5), axis=1)[:, :5] for counts in batch_counts])
    seconds = time.perf_counter() - start_time
    results = top_ids.tolist()
print(json.dumps([seconds, results]))
