set -eu
cd /etc/ray/tls
cp ../ca/ca.crt .
cat >names <<EOF
subjectAltName = IP:$POD_IP, IP:127.0.0.1, DNS:localhost, DNS:${FQ_RAY_IP:-localhost}, $NAMES
EOF
openssl ecparam -genkey -name prime256v1 -noout -out tls.key
openssl req -new -key tls.key -subj /CN=ray-node |
  openssl x509 -req -CA ca.crt -CAkey ../ca/ca.key -set_serial "0x`openssl rand -hex 16`" -days 825 -extfile names -out tls.crt
