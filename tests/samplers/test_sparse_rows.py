import numpy as np
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import sparse

from ns4ar_tf.sparse_rows import contains_pairs, draw_absent, draw_present


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=12)))
def test_rows_agree_with_the_dense_matrix(dense):
    matrix, rng = sparse.csr_array(dense.astype(np.float32)), np.random.default_rng(0)
    rows = np.arange(len(dense))
    columns = np.tile(np.arange(-1, dense.shape[1]), (len(rows), 1))
    assert contains_pairs(matrix, rows, columns).tolist() == [[False, *row] for row in dense]
    for row, drawn in zip(dense, draw_present(matrix, rows, 400, rng), strict=True):
        assert set(drawn) == (set(np.flatnonzero(row)) or {-1})
    rows = rows[~dense.all(axis=1)]
    for row, drawn in zip(dense[rows], draw_absent(matrix, rows, 400, rng), strict=True):
        assert set(drawn) == set(np.flatnonzero(~row))
