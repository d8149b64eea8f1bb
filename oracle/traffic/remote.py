"""What `--model`, `--inputs` and a replay of captures have a worker do.

The engine sends these functions by name. Each imports its module only there, because that needs
torch.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from oracle.core.results import Recipe

if TYPE_CHECKING:
    from oracle.core.op import Op
    from oracle.engine.worker.plan import Plan
    from oracle.engine.worker.service import Service
    from oracle.traffic.on_model import Demands


def verify(service: Service, files: list[str]) -> list[str]:
    from oracle.traffic import worker

    return worker.verify(service, files)


def fitted(service: Service, cases: list[Recipe]) -> list[Recipe]:
    from oracle.traffic import worker

    return worker.fitted(service, cases)


def portable(service: Service, cases: list[Recipe]) -> tuple[list[Recipe], dict[str, str]]:
    from oracle.traffic import worker

    return worker.portable(service, cases)


def inputs_plan(op: Op, *plan: *tuple[str, int, bool, bool], files: dict[str, list[str]]) -> Plan:
    from oracle.traffic import worker

    return worker.plan_for(op, *plan, files=files)


def model_plan(op: Op, *plan: *tuple[str, int, bool, bool], demands: Demands) -> Plan:
    from oracle.traffic import narrowing

    return narrowing.plan_for(op, *plan, demands=demands)


def obstacles(service: Service, name: str, demands: Demands) -> dict[str, str | None]:
    from oracle.traffic import narrowing

    return narrowing.obstacles(service, name, demands)
