# From the repository's root: docker build -f config/Dockerfile .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked

FROM debian:12.12-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/target/release/nodeclaim-reaper /usr/local/bin/
USER 65532:65532
EXPOSE 8080
ENTRYPOINT ["nodeclaim-reaper"]
CMD ["run"]
