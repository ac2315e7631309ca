# Makes the man page from moed.1.in. @VERSION@ becomes the version. A line "@OPTIONS COMMAND"
# becomes the options that COMMAND --help lists, where COMMAND is a program in the folder build.
$1 != "@OPTIONS" {
    sub(/@VERSION@/, version)
    print
    next
}
{
    help = build "/" $2 " " $3 " --help"
    while ((help | getline) > 0) {
        if ($1 !~ /^--/)
            continue
        gsub(/-/, "\\-")
        value = $2 ~ /^[A-Z]+$/ ? $2 : ""
        print ".TP\n\\fB" $1 "\\fR" (value ? " \\fI" value "\\fR" : "")
        sub("^ *[^ ]+ +" value " *", "")
        print "\\&" $0
    }
    if (close(help))
        exit 1
}
