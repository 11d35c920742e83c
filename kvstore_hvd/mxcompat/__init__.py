"""MXNet's private names, and every difference between 1.9 and 2.0."""

from kvstore_hvd.mxcompat.arrays import (
    in_gluon_class,
    legacy,
    like,
    load_arrays,
    shares_memory,
    storage_id,
    with_rows,
)
from kvstore_hvd.mxcompat.autograd import (
    BACKWARD,
    graph_variables,
    has_fresh_grad,
    is_traced,
    untracked,
)
from kvstore_hvd.mxcompat.blocks import (
    add_parameter,
    named_parameters,
    operator_settings,
    own_parameters,
    run_imperatively,
)
from kvstore_hvd.mxcompat.c_api import GET_SHAPE_64
from kvstore_hvd.mxcompat.optimizers import select_device
from kvstore_hvd.mxcompat.parameters import (
    attach_grads,
    contexts_of,
    data_of,
    defer_init,
    deferred_init,
    finish_deferred_init,
    grad_stype_of,
    grads_of,
    has_trainer,
    is_differentiable,
    load_own_part,
    load_value,
    make_additive,
    release,
    reset_contexts,
    saved_value,
    stype_of,
    was_in_trainer,
)
from kvstore_hvd.mxcompat.version import MXNET_2, Module
