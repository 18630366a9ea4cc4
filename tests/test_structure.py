import re
from graphlib import TopologicalSorter

import grimp

from tests.support.processes import ROOT


def test_no_import_cycle_even_under_type_checking():
    graph = grimp.build_graph("tidegate", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_no_cycle_among_the_web_modules_through_imports_by_name():
    graph = grimp.build_graph("tidegate", cache_dir=None)
    imports = {}
    for module in graph.find_descendants("tidegate.web"):
        path = ROOT / "src" / module.replace(".", "/")
        text = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
        named = re.findall(r'import_(?:module|string)\("(tidegate[a-z_.]*[a-z])', text)
        imports[module] = graph.find_modules_directly_imported_by(module) | set(named)
    assert "tidegate.web.flask.serving" in imports["tidegate.web.error_log"]
    TopologicalSorter(imports).prepare()
