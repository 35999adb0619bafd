import numba
import pytest

from ns4ar_tf.utils.kernels import compile_kernel


def double(value):
    return 2 * value


def flip_middle_byte(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 0xFF]) + content[middle + 1 :]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize(
    "corrupt",
    [lambda _: b"", lambda content: content[:-9], flip_middle_byte],
    ids=["empty", "truncated", "flipped"],
)
def test_a_corrupt_cache_file_is_recompiled_and_replaced(suffix, corrupt, tmp_path, monkeypatch):
    def count_cache_hits():
        kernel = compile_kernel(double)
        assert kernel(21) == 42
        return kernel.stats.cache_hits.total()

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert count_cache_hits() == 0
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(corrupt(path.read_bytes()))
    assert [count_cache_hits(), count_cache_hits()] == [0, 1]
