from ns4ar_tf.backend import tf
from ns4ar_tf.training.cluster import Cluster


def test_a_worker_warns_once_that_its_port_is_open(caplog, monkeypatch):
    monkeypatch.setattr(tf.distribute, "MultiWorkerMirroredStrategy", object)
    assert Cluster().strategy is tf.distribute.get_strategy() and not caplog.messages
    cluster = Cluster(worker=1, workers=2)
    assert cluster.strategy is cluster.strategy
    (warning,) = caplog.messages
    assert "every network interface, without authentication" in warning
