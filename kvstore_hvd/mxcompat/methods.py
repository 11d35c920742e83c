"""The names of MXNet's private methods that the hooks wrap. MXNet is archived, so they stay."""

from mxnet import gluon

from kvstore_hvd.mxcompat.version import MXNET_2

# Its `zero_grad` goes through `list_grad`.
ZERO_GRAD_OWNER = gluon.Block if MXNET_2 else gluon.ParameterDict

# Trainer
INIT_KVSTORE = "_init_kvstore"
RESCALE_GRAD = "_check_and_rescale_grad"
ALLREDUCE_GRADS = "_allreduce_grads"
UPDATE = "_update"

# Parameter
GET_ARRAYS = "_check_and_get"
MAKE_GRADS = "_init_grad"
FINISH_DEFERRED_INIT = "_finish_deferred_init"
LOAD_VALUE = "_load_init"

# HybridBlock
CALL_GRAPH = "_call_cached_op"

# mx.model, a Module's executors and SVRGModule, in 1.9
BIND_EXECUTOR = "_bind_ith_exec"
CREATE_KVSTORE = "_create_kvstore"
SVRG_CREATE_OPTIMIZER = "_create_optimizer"
SVRG_ALLOCATE_GRADIENTS = "_allocate_gradients"

# Estimator and CheckpointHandler
FIT_HANDLERS = "_prepare_default_handlers"
SAVE_SYMBOL = "_save_symbol"
SAVE_FILES = "_save_params_and_trainer"
