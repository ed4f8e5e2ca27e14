"""What a task memory's handle looks like in text. A window keeps handles when it shrinks text."""

import re

MEMORY_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)
HANDLE = re.compile(rf"hive://(?P<name>{MEMORY_NAME.pattern})/(?P<namespace>[0-9a-f]{{32}})")
