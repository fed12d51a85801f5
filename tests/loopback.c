// Preloaded into Apache's proxy, which has no setting for the address that it listens on.
// It turns a bind to every IPv4 address into a bind to 127.0.0.1.
#define _GNU_SOURCE
#include <netinet/in.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int bind(int socket, const struct sockaddr *address, socklen_t length) {
    struct sockaddr_in ipv4;
    if (length >= sizeof ipv4 && address->sa_family == AF_INET) {
        memcpy(&ipv4, address, sizeof ipv4);
        if (ipv4.sin_addr.s_addr == htonl(INADDR_ANY)) {
            ipv4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
            return (int)syscall(SYS_bind, socket, &ipv4, sizeof ipv4);
        }
    }
    return (int)syscall(SYS_bind, socket, address, length);
}
