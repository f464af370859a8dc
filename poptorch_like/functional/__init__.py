"""The training methods of `composer.functional`, for eager loops and for `trainingModel`."""

from poptorch_like.functional.alibi import apply_alibi, policy_registry
from poptorch_like.functional.augmentation import augmix_image, randaugment_image
from poptorch_like.functional.blurpool import BlurConv2d, BlurMaxPool2d, apply_blurpool
from poptorch_like.functional.channels_last import apply_channels_last
from poptorch_like.functional.checks import NoEffectWarning
from poptorch_like.functional.ema import compute_ema, copy_ema, track_ema
from poptorch_like.functional.factorization import (
    FactorizedConv2d,
    FactorizedLinear,
    apply_factorization,
)
from poptorch_like.functional.freezing import freeze_layers
from poptorch_like.functional.gated_linear_units import BERTGatedFFOutput, apply_gated_linear_units
from poptorch_like.functional.ghost_batchnorm import (
    GhostBatchNorm1d,
    GhostBatchNorm2d,
    GhostBatchNorm3d,
    apply_ghost_batchnorm,
)
from poptorch_like.functional.gradient_clipping import apply_gradient_clipping
from poptorch_like.functional.gyro_dropout import GyroDropoutLayer, apply_gyro_dropout
from poptorch_like.functional.image_operations import augmentation_sets
from poptorch_like.functional.labels import smooth_labels
from poptorch_like.functional.layernorm import (
    LPLayerNorm,
    Precision,
    apply_fused_layernorm,
    apply_low_precision_layernorm,
)
from poptorch_like.functional.mixing import cutmix_batch, cutout_batch, mixup_batch
from poptorch_like.functional.resizing import colout_batch, resize_batch
from poptorch_like.functional.selective_backprop import select_using_loss, should_selective_backprop
from poptorch_like.functional.sequences import set_batch_sequence_length
from poptorch_like.functional.squeeze_excite import (
    SqueezeExcite2d,
    SqueezeExciteConv2d,
    apply_squeeze_excite,
)
from poptorch_like.functional.stochastic_depth import apply_stochastic_depth
from poptorch_like.functional.weight_standardization import apply_weight_standardization

__all__ = [
    "BERTGatedFFOutput",
    "BlurConv2d",
    "BlurMaxPool2d",
    "FactorizedConv2d",
    "FactorizedLinear",
    "GhostBatchNorm1d",
    "GhostBatchNorm2d",
    "GhostBatchNorm3d",
    "GyroDropoutLayer",
    "LPLayerNorm",
    "NoEffectWarning",
    "Precision",
    "SqueezeExcite2d",
    "SqueezeExciteConv2d",
    "apply_alibi",
    "apply_blurpool",
    "apply_channels_last",
    "apply_factorization",
    "apply_fused_layernorm",
    "apply_gated_linear_units",
    "apply_ghost_batchnorm",
    "apply_gradient_clipping",
    "apply_gyro_dropout",
    "apply_low_precision_layernorm",
    "apply_squeeze_excite",
    "apply_stochastic_depth",
    "apply_weight_standardization",
    "augmentation_sets",
    "augmix_image",
    "colout_batch",
    "compute_ema",
    "copy_ema",
    "cutmix_batch",
    "cutout_batch",
    "freeze_layers",
    "mixup_batch",
    "policy_registry",
    "randaugment_image",
    "resize_batch",
    "select_using_loss",
    "set_batch_sequence_length",
    "should_selective_backprop",
    "smooth_labels",
    "track_ema",
]
