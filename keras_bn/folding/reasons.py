"""Why a BN stays. The codes are stable: programs may match on them."""

import enum


class Reason(enum.StrEnum):
    ACTIVATION = "activation"
    ZERO_PADDING = "zero_padding"
    NEGATIVE_SCALE = "negative_scale"
    WRONG_AXIS = "wrong_axis"
    SHARED_OUTPUT = "shared_output"
    UNEQUAL_SCALES = "unequal_scales"
    MODEL_INPUT = "model_input"
    MODEL_OUTPUT = "model_output"
    NO_RULE = "no_rule"
    OPAQUE = "opaque"
    BRANCH = "branch"
    UNKNOWN_INPUTS = "unknown_inputs"
    TRAINING_MODE = "training_mode"
    MASK = "mask"
    QUANTIZED = "quantized"
    LORA = "lora"
    OVERFLOW = "overflow"
    CANCELLATION = "cancellation"


REMEDIES = {
    Reason.ACTIVATION: "put the BN between the Dense or Conv and its activation",
    Reason.ZERO_PADDING: 'use padding="valid" there, or put the BN before the previous activation',
    Reason.NEGATIVE_SCALE: "put the BN next to the Dense or Conv, or constrain gamma with NonNeg",
    Reason.WRONG_AXIS: "normalize the axis that holds this layer's channels",
    Reason.SHARED_OUTPUT: "let the other consumers of that output take the BN's output too",
    Reason.UNEQUAL_SCALES: "normalize after the merge, or right after each branch's Dense or Conv",
    Reason.MODEL_INPUT: "follow the BN with a Dense or an unpadded Conv",
    Reason.MODEL_OUTPUT: "put the BN right after a Dense or Conv that has no activation",
    Reason.NO_RULE: "put the BN next to a standard Dense or Conv",
    Reason.OPAQUE: "build that part from standard layers with the Functional API",
    Reason.BRANCH: "let `call` take one path at inference, or give `fold` inputs of fixed sizes",
    Reason.UNKNOWN_INPUTS: "give `fold` the shapes and dtypes, as inputs=keras.Input(...)",
    Reason.TRAINING_MODE: "remove training=True from that call, and from those before it",
    Reason.MASK: "pass the mask straight to the later layers that need it",
    Reason.QUANTIZED: "fold first and quantize afterwards",
    Reason.LORA: "merge the LoRA weights first, by saving and loading them without LoRA",
    Reason.OVERFLOW: "run that layer in float32, or scale the data to unit size",
    Reason.CANCELLATION: "centre the data: its mean is far larger than its spread",
}


class Refusal(Exception):
    """Raised by a rule that cannot take a BN exactly."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason
