"""The names that `torpor` exports."""

from torpor.sdk.approvals import AsyncApproval, GuardedFile
from torpor.sdk.blocking import (
    Approval,
    Checkpoint,
    Context,
    Files,
    Group,
    Image,
    Listener,
    Process,
    Sandbox,
    Secret,
    Volume,
)
from torpor.sdk.checkpoints import AsyncCheckpoint
from torpor.sdk.code import AsyncContext, CodeError, CodeResult, Execution
from torpor.sdk.events import Event
from torpor.sdk.file_values import Difference, FileEvent, FileInfo
from torpor.sdk.files import AsyncFiles
from torpor.sdk.group_values import GroupCheckpoint, GroupInfo
from torpor.sdk.groups import AsyncGroup
from torpor.sdk.images import AsyncImage, HealthCheck, ImageInfo
from torpor.sdk.listeners import AsyncListener
from torpor.sdk.processes import AsyncProcess, Chunk, ProcessInfo, Result
from torpor.sdk.sandbox import AsyncSandbox
from torpor.sdk.secrets import AsyncSecret
from torpor.sdk.usage import Interval, Usage, UsageReport, UsageRow
from torpor.sdk.values import SandboxInfo, State, Tier
from torpor.sdk.volumes import AsyncVolume
from torpor.sdk.watches import AsyncWatch, Watch

__all__ = [
    "Approval",
    "AsyncApproval",
    "AsyncCheckpoint",
    "AsyncContext",
    "AsyncFiles",
    "AsyncGroup",
    "AsyncImage",
    "AsyncListener",
    "AsyncProcess",
    "AsyncSandbox",
    "AsyncSecret",
    "AsyncVolume",
    "AsyncWatch",
    "Checkpoint",
    "Chunk",
    "CodeError",
    "CodeResult",
    "Context",
    "Difference",
    "Event",
    "Execution",
    "FileEvent",
    "FileInfo",
    "Files",
    "Group",
    "GroupCheckpoint",
    "GroupInfo",
    "GuardedFile",
    "HealthCheck",
    "Image",
    "ImageInfo",
    "Interval",
    "Listener",
    "Process",
    "ProcessInfo",
    "Result",
    "Sandbox",
    "SandboxInfo",
    "Secret",
    "State",
    "Tier",
    "Usage",
    "UsageReport",
    "UsageRow",
    "Volume",
    "Watch",
]
