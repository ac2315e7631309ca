# Fills in moed.1.in. "@OPTIONS COMMAND" becomes the options that COMMAND --help lists.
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
