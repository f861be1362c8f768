"""PyTorch's private names: that each still does what estune needs, and that one module has them all."""

import ast
import re
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from estune.torch import _private

PACKAGE = Path(_private.__file__).parent


def leaf():
    return torch.ones(2, 2, requires_grad=True)


def multiplies():
    _private.multiply_all(values := [torch.tensor([2]), torch.tensor([3])], torch.tensor(2))
    return torch.cat(values).tolist() == [4, 6]


def adds():
    _private.add_each(values := [torch.ones(1), torch.ones(1)], [torch.ones(1), torch.zeros(1)], -3)
    return torch.cat(values).tolist() == [-2, 1]


def sees_backward():
    seen, x = [_private.backward_task()], leaf()

    def hook(_):
        seen.append(_private.backward_task() >= 0 and _private.runs_engine(_private.own_frame().f_back))
        _private.queue_callback(lambda: seen.append(x.grad is not None))

    x.register_hook(hook)
    x.sum().backward()
    return seen == [-1, True, True]


def sees_transforms():
    inside = torch.func.grad(lambda x: x * _private.is_transforming())(torch.ones(()))
    return inside == 1 and not _private.is_transforming()


def passes_subclasses_by():
    class Marked(torch.Tensor):
        pass

    with _private.without_subclasses():
        return type(torch.ones(1).as_subclass(Marked) + 1) is torch.Tensor


def keeps_from_compiling():
    function = _private.never_compiled(lambda x: (x + 1, torch.compiler.is_compiling()))
    return not torch.compile(function, backend="eager")(leaf())[1]


def remakes_modules():
    module, seen = nn.Tanh(), []
    module.note = 1
    for register in module.register_forward_pre_hook, module.register_forward_hook:
        register(lambda *_: seen.append(1))
    for register in module.register_full_backward_pre_hook, module.register_full_backward_hook:
        register(lambda *_: seen.append(1))
    attributes = _private.attributes(module)
    module.__dict__ = _private.remade(module, {}, {}, lambda _: False)
    module(leaf()).sum().backward()
    return attributes == {"training": True, "note": 1} and not seen


def sees_compiling():
    with mock.patch.dict(torch._dynamo.eval_frame.cached_backends, clear=True):
        before = _private.may_have_compiled()
        torch.compile(lambda x: x, backend="eager")
        return _private.may_have_compiled() and not before


def reads_nodes():
    x, w = leaf(), leaf()
    convolution = nn.Conv1d(2, 2, 1, stride=2, padding=3, dilation=4, groups=2)(x[None]).grad_fn
    want = {"stride": (2,), "padding": (3,), "dilation": (4,), "groups": 2, "transposed": False, "output_padding": (0,)}
    inputs = ((w * x).grad_fn, "other"), ((x @ w).grad_fn, "self"), (torch.addmm(w, x, w).grad_fn, "mat1")
    return (
        {name: _private.saved(convolution, name) for name in want} == want
        and _private.saved(convolution, "input").shape == (1, 2, 2)
        and all(_private.saved(node, name) is x for node, name in inputs)
    )


def sees_batch_statistics():
    nodes = (nn.BatchNorm1d(2).train(mode)(leaf()).grad_fn for mode in (True, False))
    return list(map(_private.uses_batch_statistics, nodes)) == [True, False]


def shares_hooks():
    optimizer = torch.optim.SGD([leaf()])
    for name in filter(_private.is_hook_registry, list(vars(optimizer))):
        delattr(optimizer, name)
    with pytest.raises(AttributeError):
        optimizer.register_step_post_hook(print)
    _private.add_hook_registries(optimizer)
    return optimizer.register_step_post_hook(print) and optimizer.register_state_dict_pre_hook(print)


def finds_step_hooks():
    optimizer = torch.optim.SGD([leaf()])
    optimizer.register_step_pre_hook(print)
    optimizer.register_step_post_hook(repr)
    return [list(hooks.values()) for hooks in _private.step_hooks(optimizer)] == [[print], [repr]]


def sees_sharding():
    """tests/ranks.py puts them to use."""
    flattened = Path(torch.__file__).with_name("distributed") / "fsdp" / "_common_utils.py"
    from torch.distributed.tensor import DTensor

    has_names = _private.is_sharded(DTensor) and hasattr(DTensor, "__create_chunk_list__")
    return has_names and '"_fsdp_flattened"' in flattened.read_text(encoding="utf-8")


def reads_modules():
    names = [list(registry) for registry in _private.registries(nn.BatchNorm1d(1))]
    return (
        names == [["weight", "bias"], ["running_mean", "running_var", "num_batches_tracked"], []]
        and _private.is_initialised(nn.Tanh())
        and not _private.is_initialised(nn.Tanh.__new__(nn.Tanh))
    )


CHECKS = {
    "_utils._flatten_dense_tensors": lambda: _private.flatten([torch.eye(2), torch.eye(1)]).tolist() == [1, 0, 0, 1, 1],
    "_foreach_mul_": multiplies,
    "_foreach_add_": adds,
    "_indices, _values": lambda: [t.tolist() for t in _private.entries(torch.arange(2).to_sparse())] == [[1], [1]],
    "_foreach_norm": lambda: _private.norms([leaf().half()], torch.float32).tolist() == [2],
    "_version": lambda: _private.version(x := torch.ones(1)) < _private.version(x.add_(1)),
    "_base": lambda: _private.base((x := leaf())[0]) is x and _private.base(x) is None,
    "_forward_pre_hooks, _forward_hooks, _backward_pre_hooks, _backward_hooks": remakes_modules,
    "_fsdp_flattened, _local_tensor, __create_chunk_list__": sees_sharding,
    "_saved_*": reads_nodes,
    "_saved_training": sees_batch_statistics,
    "_C._current_graph_task_id, _execution_engine, _engine_run_backward, sys._getframe": sees_backward,
    "sys._current_frames": lambda: threading.get_ident() in _private.frames_of_threads(),
    "_C._are_functorch_transforms_active": sees_transforms,
    "_C.DisableTorchFunctionSubclass": passes_subclasses_by,
    "_dynamo.eval_frame.skip_code": keeps_from_compiling,
    "_dynamo.eval_frame.cached_backends": sees_compiling,
    "_fields": lambda: _private.is_named_tuple(nn.utils.rnn.pack_sequence([leaf()])),
    "_functorch.config": lambda: isinstance(torch._functorch.config.check_custom_op_aliasing, bool),
    "_BatchNorm": lambda: _private.is_batch_norm(nn.SyncBatchNorm(1)) and not _private.is_batch_norm(nn.LayerNorm(1)),
    "_parameters, _buffers, _modules": reads_modules,
    "_optimizer_*": shares_hooks,
    "_optimizer_step_pre_hooks, _optimizer_step_post_hooks": finds_step_hooks,
}


@pytest.mark.parametrize("name", CHECKS)
def test_torch_still_has(name):
    message = f"torch {torch.__version__} has changed {name}; mend estune/torch/_private.py"
    try:
        assert CHECKS[name](), message
    except (AttributeError, ImportError, OSError, TypeError) as error:
        pytest.fail(f"{message}: {error}")


def foreign_names(path):
    """The private names in a module that are not its own."""
    source, names = path.read_text(encoding="utf-8"), set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            names.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.add(node.value)
        elif isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "module", "").startswith("estune"):
            names.update(re.findall(r"\w+", ast.unparse(node)))
        elif isinstance(node, ast.ClassDef):
            names.update(ast.unparse(item.targets[0]) for item in node.body if isinstance(item, ast.Assign))
    own = re.findall(r"(?:self\.|def |class )(\w+)", source)
    return {name for name in names.difference(own) if re.fullmatch(r"_[A-Za-z]\w*", name)}


def test_one_module_has_them_all_and_each_is_checked():
    found = {path.name: names for path in PACKAGE.glob("*.py") if (names := foreign_names(path))}
    assert found.pop("_private.py") <= set(re.findall(r"\w+", " ".join(CHECKS)))
    assert found == {"_accelerate.py": {"_is_accelerate_prepared"}}  # That one is not PyTorch's.
