def tool(n):
    return "/tmp/team/tools/bin/" + n
