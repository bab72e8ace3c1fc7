# Sums gcovr's CSV, whose first columns are a file, its lines and those that ran, for each folder and those above it.

BEGIN { FS = "," }

NR > 1 {
    for (folder = $1; sub("/[^/]*$", "", folder);) {
        lines[folder] += $2
        ran[folder] += $3
    }
}

END {
    for (folder in lines)
        printf "%-22s %5.1f%% of %d lines\n", folder, 100 * ran[folder] / lines[folder], lines[folder]
}
