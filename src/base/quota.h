/* The processor time that Linux's control groups allow, which is how a container is given "two CPUs". */
#ifndef TN_BASE_QUOTA_H
#define TN_BASE_QUOTA_H

/* The tightest quota on this process's groups and those above them, in cores and rounded up. It is INT_MAX if
 * there is none, or none can be read. `root` is put before every path, and is "" for the system's own. */
int tn_quota_cores(const char *root);

#endif
