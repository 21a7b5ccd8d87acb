"""Makes the change that each case's report recommends, and runs the case again. The edits are model-written."""

import contextlib
import io
import runpy
import tempfile
from pathlib import Path

import paddle

import nanwatch
from tests.support import CASES, is_finite


def leave_out(line, rows, *names):
    """Return an edit that drops these rows from the batch, after the line that spoils them."""
    kept = ", ".join(f"np.delete({name}, {rows}, 0)" for name in names)
    return "drop these samples", line, f"{line}; {', '.join(names)} = {kept}"


def replace_row(line, row, name):
    """Return an edit that puts another row in place of this one, for a batch whose other parts are drawn later."""
    other_row = 0 if row else 1
    return "drop these samples", line, f"{line}; {name}[{row}] = {name}[{other_row}]"


OUTLIERS = "x[:2] = [[900] * 4, [-900] * 4]"

# For each case: words of its report's next step, the text that the step points at, and what takes its place.
NAMED = {
    "actnorm_init_from_constant_channel": ("add 1e-06", "x.std(0)", "x.std(0) + 1e-6"),
    "adam_epsilon_zero": ("epsilon above 0", "epsilon=0.0", "epsilon=1e-8"),
    "adam_second_moment_overflow": ("by value", "Adam(0.01,", "Adam(0.01, grad_clip=nn.ClipGradByValue(1),"),
    "atan2_at_origin_in_recompute": leave_out("x[1] = 0", 1, "x", "y"),
    "batchnorm_running_variance_overflow": leave_out("x[0, 0] = 1e22", 0, "x", "y"),
    "dataset_peak_normalises_silence": leave_out("self.waves[13] = 0", 13, "self.waves"),
    "divergence_from_high_learning_rate": ("lower the learning rate", "SGD(0.15", "SGD(0.015"),
    "divide_in_unregistered_list_layer": ("to the divisor", "shifted / span", "shifted / (span + 1e-6)"),
    "dropout_empties_row_before_divide": ("to the divisor", "gate / total", "gate / (total + 1e-6)"),
    "float16_cast_overflow": leave_out("x[3] *= 1e6", 3, "x", "y"),
    "gru_summed_loss_divergence": ("lower the learning rate", "SGD(0.01", "SGD(0.001"),
    "inf_in_nested_dict_input": replace_row("ratio[0] = np.inf", 0, "ratio"),
    "inf_swallowed_by_clip": leave_out(OUTLIERS, [0, 1], "x", "y"),
    "inplace_rsqrt_of_zero_degree": ("add 1e-06", "keepdim=True)", "keepdim=True) + 1e-6"),
    "intended_mask_then_real_fault": ("add 1e-06", "log(seconds)", "log(seconds + 1e-6)"),
    "kernel_logaddexp_of_two_minus_inf": ("-1e+09", 'float("-inf")', "-1e9"),
    "kernel_silu_gradient_overflow": (
        "in float64",
        "nn.Silu()",
        'type("Wide", (nn.Layer,), {"forward": lambda _, x: F.silu(x.astype("float64")).astype("float32")})()',
    ),
    "learned_task_weight_goes_negative": (
        "softplus",
        "self.variance + paddle.log(self.variance)",
        "(positive := nn.Softplus()(self.variance)) + paddle.log(positive)",
    ),
    "log_of_zero_box_size": replace_row("boxes[2, 2] = boxes[2, 0]", 2, "boxes"),
    "mean_of_empty_selection": ("empty selection", "matched.mean()", "matched.mean() if matched.shape[0] else 0"),
    "moe_gate_renormalised_after_underflow": leave_out("x[6] = -300", 6, "x"),
    "nan_in_one_label_batch": leave_out("y[3] = np.nan", 3, "x", "y"),
    "nan_swallowed_by_relu": leave_out("x[2] = 0", 2, "x", "y"),
    "ppo_last_minibatch_of_one": ("drop_last", "range(0, 25, 8)", "range(0, 24, 8)"),
    "pylayer_backward_overflow": leave_out(OUTLIERS, [0, 1], "x", "y"),
    "shared_layer_fails_on_second_call": replace_row("right[2, 1] = -999", 2, "right"),
    "softmax_of_fully_masked_row": ("-1e+09", "-np.inf", "-1e9"),
    "sqrt_at_zero_backward": ("add 1e-06", "sqrt(squared)", "sqrt(squared + 1e-6)"),
    "stateful_relu_rnn_never_reset": ("range of that state", "state.detach()", "state.detach().clip(max=10)"),
    "where_unselected_log_backward": leave_out("x[5] = 0", 5, "x", "y"),
}

# These reports point at the code to fix, and leave the change to their reader.
POINTED_AT = {
    "class_weights_with_an_empty_class": ("criterion.weight", "0.999**counts", "0.999 ** np.maximum(counts, 1)"),
    "ddpm_schedule_nan_at_init": ("signal_scale", "1 - betas", "1 - betas.clip(max=0.999)"),
    "gradient_surgery_zero_task_gradient": (
        "handle this case on this line",
        "(g2 * g2).sum()",
        "((g2 * g2).sum() + 1e-12)",
    ),
    "nan_learning_rate_from_schedule": ("schedule", "1 - self.last_epoch / 6", "max(0, 1 - self.last_epoch / 6)"),
    "nan_weight_in_loaded_state_dict": ("loaded from", "[2, 0] = np.nan", "[2, 0] = 0"),
    "prior_bias_minus_inf_for_absent_class": ("initialized", "np.log(SHARE /", "np.log(SHARE.clip(1e-4) /"),
    "sac_squash_term_uses_scaled_action": ("check the formula", "1 - action**2", "1 - (action / limit) ** 2"),
}


def advice_for(path):
    """Run a case, and return the advice of its report, or None if it trains to its end."""
    case = runpy.run_path(str(path))
    model, optimizer = case["build"]()
    watched_optimizer = None
    if "optimizer" in case["EXPECT"]["phase"]:
        watched_optimizer = optimizer
    try:
        with contextlib.redirect_stderr(io.StringIO()), nanwatch.attach(model, watched_optimizer):
            case["train"](model, optimizer)
    except nanwatch.NonFiniteError as stop:
        return stop.fault.advice
    assert is_finite(model)
    return None


def is_fixed(path, words, old, new):
    """Check that the report has these words, and return whether the edited case trains to its end."""
    source = path.read_text()
    assert words in advice_for(path), path.stem
    assert old in source, path.stem
    with tempfile.TemporaryDirectory() as folder:
        edited = Path(folder, path.name)
        edited.write_text(source.replace(old, new))
        return advice_for(edited) is None


def main():
    faulty = {path.stem: path for path in CASES if not path.name.startswith("healthy")}
    print(f"Paddle {paddle.__version__}, {len(faulty)} faulty cases")
    for title, edits in (("name a change", NAMED), ("point at the code to fix", POINTED_AT)):
        failed = [name for name, edit in edits.items() if not is_fixed(faulty[name], *edit)]
        print(f"{len(edits)} reports {title}: {len(edits) - len(failed)} then train to the end", *failed)
    print("No cause found:", *(faulty.keys() - NAMED.keys() - POINTED_AT.keys()))
