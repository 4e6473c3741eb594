"""Lists the benchmarks, by the question that they answer."""

import ast
import pathlib


def _summary(path: pathlib.Path) -> str:
    return (ast.get_docstring(ast.parse(path.read_text("utf-8"))) or "").partition("\n")[0]


def main() -> None:
    for package in sorted(pathlib.Path(__file__).parent.glob("*/__init__.py")):
        print(f"\n{_summary(package)}")
        for path in sorted(package.parent.glob("*.py")):
            if "\ndef main(" in path.read_text("utf-8") and not path.stem.endswith("_peer"):
                name = f"benchmarks.{path.parent.name}.{path.stem}".removesuffix(".__main__")
                print(f"  python -m {name}\n      {_summary(path)}")


if __name__ == "__main__":
    main()
