"""The one way from a trainable weight to the form that it is served in.

Loading and weight sync both go through `WeightPreparer.prepare`, so they cannot drift apart.
"""

import dataclasses
import functools
import logging
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from maxtext_vllm.backends.base import Backend
from maxtext_vllm.backends.select import serving_backend
from maxtext_vllm.backends.xla.latent import UpByHead
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.model.architecture import LayerConfig, ModelConfig
from maxtext_vllm.model.blocks import make_block
from maxtext_vllm.model.layers.embedding import TiedTable
from maxtext_vllm.model.layers.linear import Matrices
from maxtext_vllm.model.layers.parameters import Axes, declare, stays_float32, weights
from maxtext_vllm.model.transformer import EMBEDDING, HEAD, Transformer, default_dtype
from maxtext_vllm.quant.base import (
    Arrays,
    LinearMethod,
    PreparingMethod,
    ServingMatrix,
)
from maxtext_vllm.quant.coded import CodedMatrix, Layout, bits_of
from maxtext_vllm.quant.separate import Part, SeparateLinearMethod
from maxtext_vllm.runtime.sharding_plan import ShardingPlan
from maxtext_vllm.runtime.weights.weight_conversion import (
    Recipe,
    convert,
    lazily_resized,
    matrix_shape,
    placed_experts,
    prepare_coded,
    shard_counts,
    sharded_fuser,
)
from maxtext_vllm.utils.lazy_tensor import LazyExperts, LazyTensor
from maxtext_vllm.utils.placement import moved

logger = logging.getLogger(__name__)

type ServingWeight = jax.Array | ServingMatrix[Any] | TiedTable | UpByHead
type _Move = Callable[[Any, NamedSharding], Any]
type Layouts = Mapping[str, Layout]

NO_LAYOUTS: Layouts = MappingProxyType({})
_FLOAT32 = jnp.dtype(jnp.float32)
_BFLOAT16 = jnp.dtype(jnp.bfloat16)


@dataclasses.dataclass(frozen=True)
class ServingSpec:
    """One of a module's serving weights: the parameters that it is made of, and its logical axes.

    It goes by the first of those parameters' paths.
    """

    paths: tuple[str, ...]
    axes: Axes
    matrices: Matrices | None = None

    @property
    def name(self) -> str:
        return self.paths[0]


def serving_specs(module: nnx.Module) -> dict[str, ServingSpec]:
    """Returns the `ServingSpec` of each of a module's parameters, by the parameter's path."""
    declared = weights(module)
    specs = {path: ServingSpec((path,), v.logical_axes) for path, v in declared.items()}
    for keys, child in nnx.iter_modules(module):
        for matrices in getattr(child, "matrices", ()):
            paths = tuple("/".join([*map(str, keys), path]) for path in matrices.paths)
            fuses = getattr(getattr(child, matrices.paths[0].split("/")[0]), "fuses", True)
            for together in [paths] if fuses else [(path,) for path in paths]:
                axes = declared[together[0]].logical_axes
                depth = int(matrices.grouped)
                flat_axes = *axes[: depth + 1], axes[depth + matrices.input_axes]
                specs |= dict.fromkeys(together, ServingSpec(together, flat_axes, matrices))
    return specs


@functools.cache
def _names_within(layer: LayerConfig) -> tuple[str, ...]:
    return tuple(dict.fromkeys(spec.name for spec in serving_specs(make_block(layer)).values()))


class WeightPreparer:
    """Casts, shards and fuses a model's weights for serving.

    `dtype` is that of activations and the KV cache; weights are rounded to `weight_dtype`.
    """

    def __init__(
        self, config: ModelConfig, mesh: Mesh, settings: Config, *, dp_attention: bool = False
    ) -> None:
        self.config = config
        self._set_module(Transformer(config), ShardingPlan.of(config, mesh, dp_attention), settings)
        if settings.enable_dp_attention and mesh.size > 1 and self.plan.attention_groups == 1:
            logger.warning(
                "enable_dp_attention changes nothing here. It needs maxtext-vllm's own vLLM "
                "worker, a model with no recurrent layers, and devices that would otherwise hold "
                "copies of every layer's KV cache."
            )

    def _set_module(self, model: nnx.Module, plan: ShardingPlan, settings: Config) -> None:
        self.settings = settings
        self.plan = plan
        self.dtype = jnp.dtype(settings.dtype or default_dtype(plan.mesh.devices.flat[0]))
        self.weight_dtype = jnp.dtype(settings.weight_dtype or self.dtype)
        self.backend = serving_backend(plan.mesh, self.dtype)
        self.method = self.backend.linear_method(
            settings.quantization == "int8", bool(settings.quantize_activations)
        )
        self.declared = weights(model)
        self.specs = serving_specs(model)

    @property
    def depth(self) -> int:
        return len(self.config.layers)

    def layer_specs(self, index: int) -> dict[str, ServingSpec]:
        """Returns one layer's specs, by their names within it."""
        names = _names_within(self.config.layers[index])
        return {name: self.specs[f"decoder/{self.config.blocks[index]}/{name}"] for name in names}

    def declaration(self, path: str) -> Any:
        """Returns a weight's shape and logical axes. A tied head's are the embedding's, turned."""
        if path == HEAD and self.config.vocab.tied:
            table = self.declared[EMBEDDING]
            return declare(table.shape[::-1], table.logical_axes[::-1])
        return self.declared[path]

    def matrices_of(self, layouts: Layouts) -> Layouts:
        """Returns `layouts` without weights that layers read directly, which must be decoded."""
        return {path: layout for path, layout in layouts.items() if self.specs[path].matrices}

    def layouts(self, coded: Layouts) -> Layouts:
        """Returns the layouts of the matrices that come coded, or are to be rounded to 8 bits.

        Each has the `input_block` that it is served with.
        """
        layouts = {**self._rounded, **coded}
        if self.settings.quantize_activations and not layouts:
            raise ConfigError(
                "quantize_activations needs quantized weights. Set quantization to int8 or fp8 too."
            )
        return {
            path: dataclasses.replace(layout, input_block=self._input_block(path, layout))
            for path, layout in layouts.items()
        }

    @functools.cached_property
    def _rounded(self) -> Layouts:
        if (code := self.settings.quantization) is None:
            return NO_LAYOUTS
        # The output head is `method`'s. As in vLLM, FP8 leaves it: it would show in the logits.
        paths = [path for path, spec in self.specs.items() if spec.matrices and path != HEAD]
        return {path: Layout(code, self._matrix_shape(path)[-2], _FLOAT32) for path in paths}

    def _input_block(self, path: str, layout: Layout) -> int:
        asked = self.settings.quantize_activations
        if not self._in_layer(path) or not (layout.input_block if asked is None else asked):
            return 0
        rows = self.plan.sharding(self.specs[path].axes[-2])
        (depth,) = rows.shard_shape(self._matrix_shape(path)[-2:-1])
        of_shard = dataclasses.replace(layout, group=math.gcd(layout.group, depth))
        block = self.backend.input_block(of_shard, depth, self.dtype)
        if asked and not block:
            raise ConfigError(
                f"quantize_activations is set, but the {self.backend.name} back end has no product "
                f"of 8-bit activations with the {layout.code} weights of {path}, as this device "
                "holds them. Unset it, or use a format that docs/quantization.md lists for it."
            )
        return block

    def _in_layer(self, path: str) -> bool:
        return path.split("/")[1] in self.config.blocks

    def least_bytes_per_parameter(self, coded: Layouts) -> float:
        floats = (
            1 if self.method.quantized else self.method.input_dtype(_BFLOAT16, self.dtype).itemsize
        )
        return min([floats, *(bits_of(each.code) / 8 for each in self.layouts(coded).values())])

    def prepare(
        self, tensors: Iterable[tuple[str, Any]], coded: Layouts = NO_LAYOUTS
    ) -> Iterator[tuple[str, ServingWeight]]:
        """Yields each serving weight with its name, once its last part has come.

        It is a new buffer on the mesh, which aliases no tensor. A device gets only its shard.
        `coded` has the layouts of the tensors that are a `CodedMatrix`.
        """
        layouts = self.layouts(coded)
        begun: dict[str, Any] = {}
        seen = set()
        for path, tensor in tensors:
            spec = self.specs[path]
            arrays = self._add(begun.pop(spec.name, None), path, tensor, layouts, moved)
            begun[spec.name] = jax.block_until_ready(arrays)
            del tensor, arrays  # Or they would live on while the next is read.
            seen.add(path)
            if seen.issuperset(spec.paths):
                yield spec.name, self._finish(spec, begun.pop(spec.name), layouts)

    def abstract(self, stored: DTypeLike, coded: Layouts = NO_LAYOUTS) -> dict[str, ServingWeight]:
        """Returns the shapes and shardings that `prepare` gives.

        `stored` is the dtype of the parameters that are not in `coded`.
        """
        coded = self.matrices_of(coded)
        layouts = self.layouts(coded)

        def tensor(path: str) -> Any:
            if path in coded:
                return coded[path].abstract(self._matrix_shape(path))
            return jax.ShapeDtypeStruct(self.declared[path].shape, stored)

        def prepared(spec: ServingSpec, values: list[Any]) -> ServingWeight:
            arrays = None
            for path, value in zip(spec.paths, values, strict=True):
                arrays = self._add(arrays, path, value, layouts, lambda array, sharding: array)
            return self._finish(spec, arrays, layouts)

        result = {}
        for spec in dict.fromkeys(self.specs.values()):
            shapes = jax.eval_shape(functools.partial(prepared, spec), [*map(tensor, spec.paths)])
            sharding = self.plan.sharding(*spec.axes)
            result[spec.name] = jax.tree.map(
                operator.methodcaller("update", sharding=sharding), shapes
            )
        return result

    def _matrix_shape(self, path: str) -> tuple[int, ...]:
        matrices = self.specs[path].matrices
        assert matrices is not None
        return matrix_shape(self.declared[path].shape, matrices)

    def _part_method(self, path: str, layouts: Layouts) -> PreparingMethod[Any]:
        if path not in layouts:
            return self.method
        # Only layers run inside `shard_map`, and XLA cannot partition a kernel.
        has_kernels = self._in_layer(path) or self.plan.mesh.size == 1
        backend = self.backend if has_kernels else Backend(self.backend.platform)
        return backend.scaled_method(layouts[path], self._matrix_shape(path)[-2])

    def method_of(self, spec: ServingSpec, layouts: Layouts) -> LinearMethod:
        methods = tuple(self._part_method(path, layouts) for path in spec.paths)
        found = {layouts.get(path) for path in spec.paths}
        if len(found) > 1 or any(layout and layout.act_order for layout in found):
            return SeparateLinearMethod(methods)
        return methods[0]

    def _add(
        self, fused: Arrays | None, path: str, value: Any, layouts: Layouts, move: _Move
    ) -> Any:
        spec = self.specs[path]
        method = self.method_of(spec, layouts)
        if isinstance(value, CodedMatrix | LazyExperts):
            part = self._coded_part(path, value, self._part_method(path, layouts), move)
        else:
            part = Part(self._float_part(path, value, layouts, move))
        index = spec.paths.index(path)
        # Their other sizes are equal.
        declared = (self.declared[each] for each in spec.paths)
        widths = tuple(math.prod(self.plan.shape(v.logical_axes, v.shape)) for v in declared)
        if isinstance(method, SeparateLinearMethod):
            return method.fuse(fused, part, index, widths)
        if len(spec.paths) == 1:
            return part.arrays
        if self.plan.mesh.size == 1:
            return method.fuse(fused, part.arrays, index, widths)
        return sharded_fuser(method, self.plan, spec.axes, index, widths)(fused, part.arrays)

    def _float_part(self, path: str, value: Any, layouts: Layouts, move: _Move) -> Arrays:
        axes = self.declared[path].logical_axes
        if isinstance(value, np.ndarray):
            value = self.plan.resized(value, axes, np)
        elif isinstance(value, LazyTensor):
            value = lazily_resized(value, axes, self.plan.shape(axes, value.shape))
        placed = move(value, self._placement(axes, value.shape))
        recipe = self._recipe(path, placed.dtype)
        if path in layouts:
            coded = layouts[path].code, self._part_method(path, layouts)
            recipe = dataclasses.replace(recipe, dtype=_FLOAT32, coded=coded)
        return convert(recipe, placed)

    def _coded_part(
        self,
        path: str,
        value: CodedMatrix | LazyExperts,
        method: PreparingMethod[CodedMatrix],
        move: _Move,
    ) -> Part:
        sharding = self.plan.sharding(*self.specs[path].axes)
        arranged = functools.partial(self._arranged, path)
        if isinstance(value, LazyExperts):
            placed = placed_experts(lambda i: arranged(value.read(i)), value.count, sharding)
        else:
            placed = jax.tree.map(lambda array: move(array, sharding), arranged(value))
        matrix, order = placed
        return Part(prepare_coded(method, sharding, matrix), order)

    def _arranged(self, path: str, matrix: CodedMatrix) -> tuple[CodedMatrix, Any]:
        """Returns the matrix ready to be sharded, and its rows' order if they were sorted."""
        spec = self.specs[path]
        declared = self.declared[path]
        assert spec.matrices is not None
        xp = np if isinstance(matrix.codes, np.ndarray) else jnp
        outputs = slice(spec.matrices.grouped + spec.matrices.input_axes, None)
        axes = declared.logical_axes[outputs]
        sizes = declared.shape[outputs]

        def padded(array: Any) -> Any:
            rows = array.shape[:-1]
            all_axes = (None,) * len(rows) + axes
            return self.plan.resized(array.reshape(*rows, *sizes), all_axes, xp).reshape(*rows, -1)

        matrix = matrix.with_columns(padded)
        sharding = self.plan.sharding(*spec.axes[-2:])
        depth_shards, width_shards = shard_counts(sharding, matrix.codes.shape[-2:])
        order = None
        if matrix.row_groups is not None and depth_shards == 1:
            matrix, order = matrix.sorted_by_group(xp)
            order = order.repeat(width_shards, axis=-1)
        return matrix.for_shards(depth_shards, width_shards), order

    def _finish(self, spec: ServingSpec, arrays: Any, layouts: Layouts) -> ServingWeight:
        return ServingMatrix(arrays, self.method_of(spec, layouts)) if spec.matrices else arrays

    def _placement(self, axes: Axes, shape: tuple[int, ...]) -> NamedSharding:
        sizes = zip(axes, shape, self.plan.shape(axes, shape), strict=True)
        return self.plan.sharding(*(axis if now == then else None for axis, now, then in sizes))

    def _recipe(self, path: str, source: jnp.dtype) -> Recipe:
        spec = self.specs[path]
        declared = self.declared[path]
        tied = path == EMBEDDING and self.config.vocab.tied
        exactness = _BFLOAT16 if self.weight_dtype == _BFLOAT16 else source
        method, value_dim = self.method, 0
        if spec.matrices or tied:
            dtype = self.method.input_dtype(exactness, self.dtype)
        elif path.endswith("wkv_b/kernel") and self.backend.splits_latent_kernel:
            method = self.backend.linear_method(int8=False)
            dtype = method.input_dtype(exactness, self.dtype)
            value_dim = next(
                each.latent.value_dim for each in self.config.attentions if each.latent
            )
        elif declared.logical_axes[0] == "vocab":
            dtype = self.backend.linear_method(int8=False).input_dtype(exactness, self.dtype)
        else:  # A kernel that a layer reads for itself, or a norm's scale, a bias or sinks.
            dtype = self.dtype if path.rpartition("/")[2] == "kernel" else _FLOAT32
        return Recipe(
            plan=self.plan,
            axes=declared.logical_axes,
            serving_axes=spec.axes,
            rounding=_FLOAT32 if stays_float32(declared) else self.weight_dtype,
            dtype=dtype,
            method=method,
            matrices=spec.matrices and spec.matrices._replace(paths=()),
            tied_vocab=self.config.vocab if tied else None,
            latent_value_dim=value_dim,
        )
