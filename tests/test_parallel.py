from ns4ar_tf.utils.parallel import map_slices, split_into_slices


def test_results_are_ordered_and_the_buffer_is_bounded(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    started = []

    def record_start(batch):
        started.append(batch.start)
        return batch.start

    for index, result in enumerate(map_slices(record_start, split_into_slices(500, 1), "")):
        assert result == index and max(started) <= index + 32
    assert len(started) == 500
