"""Every tuned constant of the engine, with its reason."""

# Size limits.

# Past this dimension, nothing forms a square matrix unasked: it takes 130 MB, and seconds.
MAX_HESSIAN_DIMENSION = 4096
# Past this, solvers that must form one refuse.
MAX_REQUIRED_HESSIAN_DIMENSION = 16_384
# Each row has a Hessian of this many classes squared.
MAX_HESSIAN_CLASSES = 100
# The entries between a large category and the other columns take at most 1 GB.
MAX_EDGE_ENTRIES = 2**27
# Up to here a standardised copy of X repays itself, and the coefficients are polished.
SMALL_ENTRIES = 2**22
# Polishing a batch takes half as many steps again, which up to here is a few milliseconds.
POLISHED_BATCH_ENTRIES = 2**19
# A float32 copy, a copy by column, or one for a compiled solver takes up to half a gigabyte.
MAX_COPIED_ENTRIES = 2**26
# The logits of all rows are stored between passes only if they take at most 256 MB.
MAX_KEPT_LOGITS = 2**25
# Sparse or categorical rows this few and narrow are quicker as a dense copy.
MAX_DENSIFIED_COLUMNS, MAX_DENSIFIED_ENTRIES = 64, 2**18
# X goes to an accelerator only if it takes less of the free memory than this.
MAX_DEVICE_MEMORY_FRACTION = 0.6
# The iteration count gets doubled, in 32 bits.
MAX_ITERATIONS = 2**29

# Scaling.

# The median of this many rows is near enough the middle of a column.
TYPICAL_ROWS = 31
# Past this many deviations from zero, a column is centred before its product, to keep its digits.
MAX_UNCENTRED_DISTANCE = 1000

# The choice of a method. A Hessian's cost is in passes.

# Up to the first cost, a Hessian in every step saves more than it costs; and up to the second
# where the coefficients are polished, which takes other methods many steps.
NEWTON_COST, POLISHED_NEWTON_COST = 1.5, 5
# Past this, a penalised fit never forms one: its penalty gives a certificate in hundreds of passes.
MAX_HESSIAN_COST = 1000
# Past this many columns, a lasso's Hessian covers only a working set.
MAX_LASSO_COLUMNS = 200
# The same on a GPU, where a working set's size is a power of two, from the second number on, so
# that few shapes are compiled.
MAX_DEVICE_LASSO_COLUMNS, MIN_DEVICE_WORKING_SET = 2048, 256
# Past this cost or dimension, a working set's Hessian costs more than the products that it saves.
MAX_WORKING_SET_HESSIAN_COST, MAX_WORKING_SET_DIMENSION = 100, 2048
# A working set grows by at least this many columns, and takes those within this factor of entry.
MIN_WORKING_SET_GROWTH, WORKING_SET_MARGIN = 32, 1.03
# It grows by the first factor; or by the second, after this fraction of its new columns has stayed.
WORKING_SET_GROWTH, FAST_WORKING_SET_GROWTH, KEPT_FRACTION = 1.5, 6, 0.85
# The iterations on one working set: at most; and while columns outside it are waiting to enter.
MAX_WORKING_SET_ITERATIONS, PROVISIONAL_ITERATIONS = 40, 2
# Float32 halves the time of a Gram matrix, which is noticeable from this many nanoseconds.
FLOAT32_GRAM_NANOSECONDS = 200_000

# L-BFGS.

LBFGS_MEMORY = 12
# A new Hessian gains about this many natural logarithms of the gap in each pass.
NEWTON_RATE = 6
# The relative noise in a low-precision cost; a line search that needs more trials has met it.
LOW_PRECISION_NOISE, LOW_PRECISION_TRIALS = 1e-5, 5
# TF32 resolves a change of the gradient to about a thousandth, and its square to this.
TF32_RESOLUTION = 1e-6
# The error of a cost in TF32, as a fraction of its change from the anchor.
TF32_COST_ERROR = 2e-3
SKETCH_RANK = 32
# From this many classes one Gram matrix serves every step, and this many rows give its factor.
MIN_FIXED_GRAM_CLASSES, MEAN_CURVATURE_ROWS = 12, 512
# A class's curvature is centred this far towards its probable rows, as the surest have little.
CLASS_CENTRE_FRACTION = 0.8
# A class's squared distance from the mean, in standard deviations, past which an outlier made it.
MAX_CLASS_CENTRE_DISTANCE = 1000
# Up to this ratio between their sizes, classes are given the same curvature.
MAX_BALANCED_CLASS_RATIO = 4
# With no reliable curvature, a Newton step is cut to this length, so a line search can come back.
MAX_UNRELIABLE_STEP = 1000

# A warm start from a sample.

MAX_SAMPLE_ITERATIONS = 12
# A sample is first thinned by this factor, if it then has this many rows for each parameter.
SAMPLE_THINNING, MIN_ROWS_PER_PARAM = 8, 25
# A step that moves no coefficient or no logit this far leaves each row's curvature about right.
SHORT_SAMPLE_STEP, MAX_EXTRA_SAMPLE_STEPS = 0.2, 2
# A sample whose cost falls to this fraction of its first is taken to be separated.
SEPARATED_COST_RATIO = 0.01
# With fewer rows than this away from its usual value, a column is likely to separate a sample.
MIN_COLUMN_SUPPORT = 6

# The lasso's subproblem.

# Its linear solves. With no matrix each is a few products, and a new model soon gains more.
MAX_SUBPROBLEM_SOLVES, MAX_INEXACT_SOLVES, MAX_SUBPROBLEM_PRODUCTS = 100, 10, 30
# The solves of one step in which parameters may leave kinks. Pivoting that takes more is cycling.
MAX_PIVOTS = 6
# If no larger fraction of a step descends, it ends where a parameter first meets a kink.
MIN_BACKTRACKED_STEP = 1e-3
# The factor by which it reduces the subgradient; a stale Hessian's own error is the larger.
SUBPROBLEM_ACCURACY, STALE_SUBPROBLEM_ACCURACY = 1e-4, 5e-3
# The subproblem's error may take this fraction of `tol` in a group lasso's certificate.
SUBPROBLEM_GAP_FRACTION = 0.05
# The Newton steps of a group lasso's subproblem, with a matrix and without.
MAX_GROUP_STEPS, MAX_INEXACT_GROUP_STEPS = 100, 10
# The groups' curvature changes in every step, so a more accurate solve would be wasted.
GROUP_SOLVE_ACCURACY = 0.01
# Up to this dimension, one fit's direct solve is quicker than conjugate gradients.
MAX_DIRECT_GROUP_DIMENSION = 128
ANDERSON_MEMORY = 5
# A column duplicates the others if they leave less of it than this many times the rounding error.
DUPLICATE_PIVOT = 1e4

# The certificate.

# It allows for this relative error in H⁻¹.
MAX_INVERSE_ERROR = 0.01
# The dual point is feasible while no logit moves by 1.
MAX_LOGIT_CHANGE = 0.5
# What rounding leaves of an intercept's gradient is charged over this distance. Probabilities
# underflow well within it.
MAX_INTERCEPT_DISTANCE = 1000
# A first certificate that misses by less than this factor is not worth a Hessian: a step will do.
RETRY_TOL_FACTOR = 1000
# The size of the perturbation with which an estimate tests every row for separation.
SEPARATION_PERTURBATION = 1e-4
# This many rows for each class determine the intercepts' step, which is all the certificate needs.
INTERCEPT_ROWS_PER_CLASS, MIN_INTERCEPT_ROWS = 8, 1024
# Each refinement of a Hessian gains up to eight digits of its condition number.
MAX_REFINEMENTS = 4
# With no exact closing step, the squared distance in standard errors is brought to this × tol².
POLISH_FACTOR, BATCH_POLISH_FACTOR = 1e2, 1e4
# The certificates that may follow the first success, while the coefficients are polished.
MAX_POLISH_ATTEMPTS = 3

# Firth's other minima.

# The starts after the first; the steps towards a likelihood's maximum, which may be infinite; and
# the steps from each start.
N_FIRTH_STARTS, LIKELIHOOD_START_ITERATIONS, MAX_RESTART_ITERATIONS = 4, 12, 200
# A start needs no accuracy; and one that moves no logit this far is in the same basin.
LIKELIHOOD_START_TOL, MIN_RESTART_LOGIT_CHANGE = 1e-4, 0.5

# Pauses for diagnosis.

# A run that has taken this many passes or Hessians may be on a problem that has no optimum.
SUSPICIOUS_PASSES, SUSPICIOUS_HESSIANS = 300, 15
# A fit that began on a sample and then needs this many is searched for separation at once.
SUSPICIOUS_HESSIANS_AFTER_SAMPLE = 2
# From this many Hessians on, each Newton step is examined for separation.
ORDINARY_HESSIANS = 6
# Newton's method ends within the first number of steps on most data that has an optimum, so a
# compiled run pauses then. Under vmap, one member can hold up the others for the second number.
PAUSE_ITERATIONS, TRACED_NEWTON_ITERATIONS = 10, 100

# Batches.

# The factor by which a shared Hessian typically overstates a row's curvature for another member.
SHARED_CURVATURE_RATIO = 5
# A member leaves its batch after this many failed certificates, or iterations on the host.
MAX_BATCH_FAILURES, MAX_BATCH_ITERATIONS = 4, 32
# The steps that a batch takes on one Hessian before it may form another.
MIN_SHARED_STEPS = 5
# Up to this dimension, a Hessian for each resample in every step saves more than it costs.
MAX_MEMBER_NEWTON_DIMENSION = 20
# The largest Hessian that a batch on the host shares.
MAX_SHARED_DIMENSION = 2048
# The logits of a batch without a Hessian, past which a matrix product gains no more speed.
MAX_BATCH_LOGITS, MAX_DEVICE_BATCH_LOGITS = 24, 256
# With a fixed Gram matrix a batch also shares its float64 passes and its certificate.
MAX_FIXED_GRAM_LOGITS = 400
# A batch of resamples has at least this many, unless one's weights or Hessian has more entries.
MIN_RESAMPLE_BATCH, MAX_MEMBER_ENTRIES = 32, 2**18
# The rows up to which the host fits all folds as one batch, and the iterations of such a batch.
MAX_FOLD_BATCH_ROWS, MAX_FOLD_ITERATIONS = 5000, 96
# A batch of labels has at most this many entries in its targets, or in its Hessians' temporaries.
MAX_LABEL_BATCH_ENTRIES = 2**26
# Up to this cost for all labels' Hessians, Newton steps are quicker than a shared Gram matrix.
LABEL_NEWTON_COST = 8

# Paths.

# The first and the largest batch. On a working set, each further member exchanges more columns.
FIRST_PATH_BATCH, MAX_PATH_BATCH, MAX_SCREENED_BATCH = 8, 24, 12
# A batch that took at most the first number of steps is followed by a larger; past the second, by
# a smaller.
FAST_BATCH_STEPS, SLOW_BATCH_STEPS = 7, 13
# A working set of classes or groups with more parameters for each row is quicker one fit at a time.
MAX_SHARED_PARAMS_PER_ROW = 3
# Ridges that share a factorization lose a digit of it for each factor of 10 between them.
MAX_RIDGE_RATIO = 1e10
# With `l1`, a batch's Hessian has only its weakest ridge, which the others exceed by at most this.
MAX_ELASTIC_NET_RATIO = 4
# A column is a candidate if its gradient is expected within this fraction of entry. This many
# candidates are always allowed.
CANDIDATE_RATIO, MIN_CANDIDATES = 0.8, 200
# A line through two solutions is extrapolated by at most this many times their distance.
MAX_EXTRAPOLATION = 16
# Tuning extends its grid while a tenth of the penalty gains this fraction of the first loss.
MIN_LOSS_DECREASE = 1e-4
# With this many rows a column, one fold's solutions are good starts for the next.
MIN_ROWS_FOR_SHARED_STARTS = 100
