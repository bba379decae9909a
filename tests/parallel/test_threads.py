"""The thread pool."""

from spicefast.parallel.threads import Pool


def test_pool_map_preserves_order_and_bounds_read_ahead():
    source = iter(range(1000))
    with Pool(3) as pool:
        results = pool.map(lambda n: n * n, source)
        assert [next(results) for _ in range(10)] == [n * n for n in range(10)]
    assert next(source) < 20
