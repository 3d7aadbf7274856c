"""The ops in torch's database of which no sample converts. One more or one less fails a test."""

_EVERYWHERE = """
    _segment_reduce.lengths _segment_reduce.offsets as_strided_scatter cdist chalf cholesky
    cholesky_inverse cholesky_solve combinations copysign corrcoef cov cummax cummin cumprod
    diagonal_scatter digamma erfinv fmax fmin frexp gcd geqrf grid_sampler_3d hash_tensor histogram
    histogramdd hypot i0 igamma igammac index_reduce.amax index_reduce.amin index_reduce.mean
    index_reduce.prod inverse kthvalue lcm lgamma linalg.cholesky linalg.cholesky_ex linalg.cond
    linalg.eig linalg.eigh linalg.eigvals linalg.eigvalsh linalg.householder_product linalg.inv
    linalg.inv_ex linalg.ldl_factor linalg.ldl_factor_ex linalg.ldl_solve linalg.lstsq
    linalg.lstsq.grad_oriented linalg.lu linalg.lu_factor linalg.lu_factor_ex linalg.lu_solve
    linalg.matrix_exp linalg.pinv linalg.pinv.hermitian linalg.pinv.singular linalg.qr
    linalg.slogdet linalg.solve linalg.solve_ex linalg.solve_triangular linalg.svd linalg.svdvals
    linalg.tensorinv linalg.tensorsolve linalg.vander lu lu_solve lu_unpack masked.cumprod
    masked.median matrix_exp median mode mvlgamma.mvlgamma_p_1 mvlgamma.mvlgamma_p_3
    mvlgamma.mvlgamma_p_5 nanmedian nextafter nn.functional.ctc_loss
    nn.functional.fractional_max_pool2d nn.functional.fractional_max_pool3d nn.functional.pdist
    nonzero_static norm.nuc orgqr ormqr pca_lowrank pinverse polygamma.polygamma_n_0
    polygamma.polygamma_n_1 polygamma.polygamma_n_2 polygamma.polygamma_n_3 polygamma.polygamma_n_4
    put qr resize_as_ searchsorted special.airy_ai special.bessel_j0 special.bessel_j1
    special.bessel_y0 special.bessel_y1 special.chebyshev_polynomial_t
    special.chebyshev_polynomial_u special.chebyshev_polynomial_v special.chebyshev_polynomial_w
    special.digamma special.erfinv special.gammaln special.hermite_polynomial_h
    special.hermite_polynomial_he special.i0 special.i0e special.i1 special.i1e
    special.laguerre_polynomial_l special.legendre_polynomial_p special.modified_bessel_i0
    special.modified_bessel_i1 special.modified_bessel_k0 special.modified_bessel_k1
    special.multigammaln.mvlgamma_p_1 special.multigammaln.mvlgamma_p_3
    special.multigammaln.mvlgamma_p_5 special.ndtri special.polygamma.special_polygamma_n_0
    special.psi special.scaled_modified_bessel_k0 special.scaled_modified_bessel_k1
    special.shifted_chebyshev_polynomial_t special.shifted_chebyshev_polynomial_u
    special.shifted_chebyshev_polynomial_v special.shifted_chebyshev_polynomial_w
    special.spherical_bessel_j0 special.zeta svd svd_lowrank torch.special.gammainc
    torch.special.gammaincc triangular_solve uniform unique_consecutive
"""
_ONLY_IN_PROGRAMS = """
    empty_permuted masked_select nn.functional.gaussian_nll_loss nn.functional.one_hot
    nn.functional.rrelu
"""
_ONLY_IN_SCRIPTS = """
    H __rxor__ _batch_norm_with_update _chunk_cat _native_batch_norm_legit _softmax_backward_data
    _unsafe_masked_index _unsafe_masked_index_put_accumulate _upsample_bilinear2d_aa acosh addbmm
    addcdiv addmv addr adjoint alias_copy angle arccosh arcsinh arctanh argwhere as_strided_copy
    asinh atanh bincount bitwise_xor block_diag bucketize cartesian_prod cauchy cdouble cfloat
    column_stack complex cosh count_nonzero cumulative_trapezoid deg2rad diag diag_embed diagflat
    diagonal_copy diff dist dsplit dstack erfc exp2 expand_copy expm1 exponential fft.fft fft.fft2
    fft.fftn fft.fftshift fft.hfft fft.hfft2 fft.hfftn fft.ifft fft.ifft2 fft.ifftn fft.ifftshift
    fft.ihfft fft.ihfft2 fft.ihfftn fft.irfft fft.irfft2 fft.irfftn fft.rfft fft.rfft2 fft.rfftn
    fill fix fliplr flipud float_power frac geometric gradient grid_sampler_2d heaviside histc
    hsplit index_add inner isclose isin isneginf isposinf isreal kron ldexp linalg.diagonal
    linalg.matrix_power linalg.matrix_rank linalg.matrix_rank.hermitian linalg.multi_dot
    linalg.vecdot log_normal logaddexp logaddexp2 logcumsumexp logspace.tensor_overload mH mT
    masked.logaddexp matrix_power max_pool2d_with_indices_backward msort nanmean nanquantile nansum
    narrow_copy native_batch_norm native_dropout_backward native_group_norm new_empty
    new_empty_strided new_full new_ones new_zeros nn.functional.bilinear
    nn.functional.binary_cross_entropy nn.functional.channel_shuffle
    nn.functional.cosine_embedding_loss nn.functional.hinge_embedding_loss nn.functional.huber_loss
    nn.functional.interpolate.area nn.functional.interpolate.nearest-exact nn.functional.l1_loss
    nn.functional.margin_ranking_loss nn.functional.max_unpool1d nn.functional.max_unpool1d.grad
    nn.functional.max_unpool2d nn.functional.max_unpool2d.grad nn.functional.max_unpool3d
    nn.functional.max_unpool3d.grad nn.functional.multi_margin_loss
    nn.functional.multilabel_margin_loss nn.functional.poisson_nll_loss nn.functional.rms_norm
    nn.functional.smooth_l1_loss nn.functional.soft_margin_loss nn.functional.threshold
    nn.functional.triplet_margin_loss permute_copy polar positive quantile rad2deg ravel real renorm
    resize_ rms_norm rot90 scatter_reduce.mean select_scatter sgn signbit sinc sinh slice_scatter
    special.entr special.erfc special.erfcx special.exp2 special.expm1 special.log_ndtr special.ndtr
    special.sinc special.xlog1py special.xlogy split_with_sizes_copy squeeze_copy sum_to_size t_copy
    take_along_dim torch.ops.aten._safe_softmax.default trace transpose_copy trapezoid trapz trunc
    unbind_copy unfold_copy unsqueeze_copy vdot view_as_complex view_copy vsplit xlogy
"""

REFUSED = {*_EVERYWHERE.split(), *_ONLY_IN_PROGRAMS.split()}
REFUSED_IN_SCRIPTS = {*_EVERYWHERE.split(), *_ONLY_IN_SCRIPTS.split()}
