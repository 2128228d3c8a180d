"""Generates `coppice.v1`: the messages, and a typed constant for each call.

protoc's own Python output refuses any protobuf runtime older than itself. These modules hold only
descriptors, which every runtime loads, so the trainer's version is never the wrong one.
"""

from importlib import resources
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from grpc_tools import protoc  # type: ignore[import-untyped]

HEADER = "# Generated from proto/coppice/v1 when the wheel was built.\n# mypy: ignore-errors\n"


def generate(protos: Path, out: Path) -> None:
    sources = sorted(path.relative_to(protos) for path in protos.glob("coppice/v1/*.proto"))
    includes = [f"-I{protos}", f"-I{resources.files('grpc_tools') / '_proto'}"]
    outputs = [f"--pyi_out={out}", f"--descriptor_set_out={out / 'descriptors'}"]
    if protoc.main(["protoc", *includes, *outputs, *(path.as_posix() for path in sources)]):
        raise RuntimeError(f"protoc cannot compile {protos}/coppice/v1")

    files = FileDescriptorSet.FromString((out / "descriptors").read_bytes()).file
    for file in files:
        module = out / f"{module_name(file.name).replace('.', '/')}.py"
        module.write_text(HEADER + messages(file))
        stub = module.with_suffix(".pyi")
        stub.write_text(HEADER + stub.read_text())
    lines = ["from coppice._method import Method"]
    for file in files:
        names = [item.name for item in file.message_type]
        lines += [f"from {module_name(file.name)} import {name} as {name}" for name in names]
    lines += [line for file in files for line in services(file)]
    (out / "coppice/v1/__init__.py").write_text(HEADER + "\n".join(lines) + "\n")


def module_name(proto: str) -> str:
    return proto.removesuffix(".proto").replace("/", ".") + "_pb2"


def messages(file: FileDescriptorProto) -> str:
    lines = [
        "from google.protobuf import descriptor_pool, message_factory",
        "from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper",
        *(f"import {module_name(dependency)}" for dependency in file.dependency),
        f"DESCRIPTOR = descriptor_pool.Default().AddSerializedFile({file.SerializeToString()!r})",
    ]
    for message in file.message_type:
        descriptor = f"DESCRIPTOR.message_types_by_name[{message.name!r}]"
        lines.append(f"{message.name} = message_factory.GetMessageClass({descriptor})")
    for enum in file.enum_type:
        lines.append(f"{enum.name} = EnumTypeWrapper(DESCRIPTOR.enum_types_by_name[{enum.name!r}])")
        lines += [f"{value.name} = {value.number}" for value in enum.value]
    return "\n".join(lines) + "\n"


def services(file: FileDescriptorProto) -> list[str]:
    lines = []
    for service in file.service:
        lines.append(f"class {service.name}:")
        for method in service.method:
            path = f"/{file.package}.{service.name}/{method.name}"
            types = (name.rpartition(".")[2] for name in (method.input_type, method.output_type))
            lines.append(f"    {method.name} = Method({path!r}, {', '.join(types)})")
    return lines
