import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from ns4ar_tf.utils.sparse_products import multiply_sparse


@given(st.integers(0, 999), st.tuples(*[st.integers(0, 9)] * 3), st.sampled_from([0.1, 0.5, 1]))
def test_equals_the_dense_product_and_stores_no_zeros(seed, sizes, density):
    rng = np.random.default_rng(seed)
    left, right = (  # small integers, whose sums often cancel
        (rng.integers(-2, 3, shape) * (rng.random(shape) < density)).astype(np.float32)
        for shape in (sizes[:2], sizes[1:])
    )
    actual = multiply_sparse(sparse.csr_array(left), sparse.csr_array(right))
    assert actual.dtype == np.float32 and actual.nnz == np.count_nonzero(left @ right)
    np.testing.assert_array_equal(actual.toarray(), left @ right)
